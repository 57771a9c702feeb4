//! A BERT-style model's `config.json`, and the files that sentence-transformers adds to it.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use kvloom_kernels::{LANES, MAX_HEAD_DIM};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::settings::read_json;
use crate::error::LoadError;

const MODEL_TYPES: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

#[derive(Clone, Debug)]
pub struct PoolingConfig {
    /// The most tokens in an input, special ones included.
    pub max_tokens: usize,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// Whether text is put in lower case before it is tokenized.
    pub lowercases: bool,
    pub(super) head: Head,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) norm_epsilon: f32,
    pub(super) positions: usize,
    /// RoBERTa counts positions from after its padding token's id.
    pub(super) first_position: usize,
    pub(super) segments: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Head {
    /// The first token's state, or the mean of all.
    Embedding { is_mean: bool, normalizes: bool },
    /// One logit, or its sigmoid.
    Score { has_sigmoid: bool },
}

#[derive(Deserialize)]
struct File {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    max_position_embeddings: NonZeroU16,
    type_vocab_size: Option<NonZeroU16>,
    pad_token_id: Option<u16>,
    layer_norm_eps: Option<f32>,
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl PoolingConfig {
    /// Whether `config` is the `config.json` of such a model.
    pub fn describes(config: &Path) -> bool {
        let is_encoder = |json: Value| json["model_type"].as_str().is_some_and(|name| MODEL_TYPES.contains(&name));
        !kvloom_gguf::is_gguf(config) && read_json(config).is_ok_and(is_encoder)
    }

    /// `beside` finds another of the model's files by its name, if there is one.
    pub fn read<E: From<LoadError>>(
        path: &Path,
        beside: impl Fn(&str) -> Result<Option<PathBuf>, E>,
    ) -> Result<Self, E> {
        let json = read_json(path)?;
        let file: File = parse(path, &json)?;
        let is_bert = json["model_type"] == "bert";
        let first_position = if is_bert { 0 } else { usize::from(file.pad_token_id.unwrap_or(1)) + 1 };
        let positions = usize::from(file.max_position_embeddings.get());
        let sentences = beside("sentence_bert_config.json")?.map_or(Ok(Value::Null), |path| read_json(&path))?;
        let scores = json["architectures"][0].as_str().is_some_and(|name| name.ends_with("ForSequenceClassification"));
        let config = Self {
            max_tokens: positions
                .saturating_sub(first_position)
                .min(sentences["max_seq_length"].as_u64().map_or(positions, |tokens| tokens as usize)),
            vocab_size: file.vocab_size.get() as usize,
            hidden_size: file.hidden_size.get().into(),
            lowercases: sentences["do_lower_case"] == true,
            head: if scores { score_head(&json)? } else { embedding_head(beside)? },
            intermediate_size: file.intermediate_size.get().into(),
            layers: file.num_hidden_layers.get().into(),
            heads: file.num_attention_heads.get().into(),
            norm_epsilon: file.layer_norm_eps.unwrap_or(1e-12),
            positions,
            first_position,
            segments: file.type_vocab_size.map_or(2, |count| count.get().into()),
        };
        Ok(config.checked(&json)?)
    }

    /// Whether it scores a query and a document together. Otherwise it embeds a text.
    pub fn reranks(&self) -> bool {
        matches!(self.head, Head::Score { .. })
    }

    fn checked(self, json: &Value) -> Result<Self, LoadError> {
        for (key, runs) in
            [("hidden_act", &["gelu", "gelu_new", "gelu_pytorch_tanh"][..]), ("position_embedding_type", &["absolute"])]
        {
            if let Some(value) = json[key].as_str().filter(|value| !runs.contains(value)) {
                return Err(LoadError::Unsupported(format!(
                    "an encoder's {key} is {value:?}, and only {} runs",
                    runs[0]
                )));
            }
        }
        let head_dim = self.hidden_size / self.heads;
        let fits = [self.hidden_size, self.intermediate_size].iter().all(|size| size.is_multiple_of(2 * LANES));
        if !fits || !self.hidden_size.is_multiple_of(self.heads * LANES) || head_dim > MAX_HEAD_DIM {
            let cause =
                format!("an encoder's widths must be multiples of 32, and its heads of {LANES} up to {MAX_HEAD_DIM}");
            return Err(LoadError::Unsupported(cause));
        }
        if self.max_tokens < 4 {
            return Err(LoadError::Unsupported(format!("an input of {} tokens has no room for text", self.max_tokens)));
        }
        Ok(self)
    }
}

fn parse<T: DeserializeOwned>(path: &Path, json: &Value) -> Result<T, LoadError> {
    T::deserialize(json).map_err(|error| LoadError::Invalid { path: path.into(), cause: error.to_string() })
}

fn score_head(json: &Value) -> Result<Head, LoadError> {
    let labels = json["id2label"].as_object().map(|labels| labels.len() as u64).or(json["num_labels"].as_u64());
    if labels != Some(1) {
        return Err(LoadError::Unsupported(format!(
            "it classifies into {} labels, and a reranker has one",
            labels.unwrap_or(2)
        )));
    }
    let named = [&json["sentence_transformers"]["activation_fn"], &json["sbert_ce_default_activation_function"]];
    Ok(Head::Score {
        has_sigmoid: !named.into_iter().find_map(Value::as_str).is_some_and(|name| name.ends_with("Identity")),
    })
}

/// A model that sentence-transformers has not packaged gives its first token's state, normalised, as in vLLM.
fn embedding_head<E: From<LoadError>>(beside: impl Fn(&str) -> Result<Option<PathBuf>, E>) -> Result<Head, E> {
    let Some(path) = beside("modules.json")? else { return Ok(Head::Embedding { is_mean: false, normalizes: true }) };
    let (mut is_mean, mut normalizes) = (false, false);
    for Module { path: folder, class } in parse::<Vec<_>>(&path, &read_json(&path)?)? {
        match class.rsplit('.').next() {
            Some("Transformer") => {}
            Some("Normalize") => normalizes = true,
            Some("Pooling") => {
                let missing =
                    || LoadError::Invalid { path: path.clone(), cause: format!("{folder:?} has no config.json") };
                is_mean = pools_by_mean(&read_json(&beside(&format!("{folder}/config.json"))?.ok_or_else(missing)?)?)?;
            }
            _ => {
                return Err(LoadError::Unsupported(format!("the module {class:?} of modules.json does not run")).into());
            }
        }
    }
    Ok(Head::Embedding { is_mean, normalizes })
}

fn pools_by_mean(json: &Value) -> Result<bool, LoadError> {
    let flags = json.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
    let flagged = flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match &Vec::from_iter(flagged.chain(json["pooling_mode"].as_str()))[..] {
        ["mean_tokens" | "mean"] => Ok(true),
        ["cls_token" | "cls"] => Ok(false),
        modes => Err(LoadError::Unsupported(format!("it pools by {modes:?}, and only mean and cls run"))),
    }
}
