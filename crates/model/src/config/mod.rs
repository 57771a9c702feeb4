//! `config.json`, or the like in a GGUF file: a model's shape, and whether it can be run.

pub(crate) mod layers;
pub(crate) mod rope;
pub(crate) mod settings;
mod size;

use std::path::Path;

use serde_json::{Value, json};

use self::layers::{Attention, Decoder, Mixer};
use self::rope::Scaling;
use self::settings::{Settings, read_json, unsupported};
use crate::checkpoint::Quantization;
use crate::error::LoadError;
use crate::families::Family;
use crate::gguf::{self, Gguf};

/// The shape of a decoder that the kernels can run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest sequence. See [`Self::for_context`] for a model with LongRoPE.
    pub max_positions: usize,
    /// The token that begins a text.
    pub start_token: u32,
    /// Whether the embeddings may stand in for the output projection.
    pub(crate) tied_embeddings: bool,
    pub(crate) quantization: Quantization,
    /// Present if the weights are in a GGUF file.
    pub(crate) gguf: Option<Gguf>,
    pub(crate) family: &'static Family,
    pub(crate) decoder: Decoder,
    /// `max_position_embeddings`.
    trained_positions: usize,
}

impl ModelConfig {
    /// `path` is a `config.json` or a GGUF file.
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        if kvloom_gguf::is_gguf(path) { gguf::read_config(path) } else { Self::from_json(path, read_json(path)?) }
    }

    /// `path` is for messages.
    pub(crate) fn from_json(path: &Path, json: Value) -> Result<Self, LoadError> {
        // The architecture goes first: another one's config would otherwise fail on some missing field.
        let (family, json) = text_model(crate::vision::decoder_config(json))?;
        let defaults = family.defaults();
        // Some models write -1 or null for having no such token.
        let start_token = json["bos_token_id"].as_u64().or(defaults["bos_token_id"].as_u64()).unwrap_or(0);
        let quantization = Quantization::read(&json["quantization_config"])?;
        let settings = Settings::new(path, json, defaults);
        let (vocab_size, trained_positions) =
            (settings.size("vocab_size")?, settings.length("max_position_embeddings")?);
        let mut config = Self {
            vocab_size,
            hidden_size: settings.size("hidden_size")?,
            max_positions: trained_positions,
            start_token: start_token.min(vocab_size as u64 - 1) as u32,
            tied_embeddings: settings.optional("tie_embedding")?.unwrap_or(settings.flag("tie_word_embeddings")?),
            quantization,
            gguf: None,
            family,
            decoder: (family.describe)(&settings)?,
            trained_positions,
        };
        settings.refuse_unread()?;
        config.decoder.check()?;
        if config.decoder.layer_inputs.is_some_and(|inputs| inputs.vocab_size < vocab_size) {
            return unsupported("its vocab_size_per_layer_input is less than its vocab_size");
        }
        config.drop_idle_window();
        Ok(config.for_context(None))
    }

    /// The model as it runs when sequences may be `max_model_len` long. Only LongRoPE depends on that.
    ///
    /// transformers changes its factors when a sequence outgrows the original context, which changes all its KV. Here,
    /// as in vLLM, they are fixed: the long ones if `max_model_len` is beyond that context, and otherwise the short
    /// ones, with `max_positions` at its end.
    #[must_use]
    pub fn for_context(mut self, max_model_len: Option<usize>) -> Self {
        for rope in self.decoder.attentions_mut().filter_map(|attention| attention.rope.as_mut()) {
            if let Scaling::LongRope { context, extended, .. } = &mut rope.scaling {
                *extended = max_model_len.is_some_and(|length| length > *context);
                self.max_positions = self.trained_positions.min(if *extended { usize::MAX } else { *context });
            }
        }
        self
    }

    /// Whether spans are computed after [`Self::start_token`] even if the chat template starts with another token. Version 1
    /// of the disk tier names these families' spans by it.
    pub fn anchors_spans_on_start_token(&self) -> bool {
        self.family.is_one_of(&["llama", "mistral", "qwen2", "qwen3"])
    }

    /// Whether any layer keeps a state that sums up the whole prefix, in place of KV.
    pub fn has_recurrent_layers(&self) -> bool {
        self.decoder.layers.iter().any(|layer| !matches!(layer.mixer, Mixer::Attention(_)))
    }

    /// A window that no sequence can fill is no window, and the cache is simpler without one.
    fn drop_idle_window(&mut self) {
        let decoder = &mut self.decoder;
        let one_shape = |first: &Attention| decoder.attentions().all(|other| other.kv_shape() == first.kv_shape());
        let one_source = decoder.attentions().all(|attention| attention.kv_source != layers::KvSource::Shared);
        let one_group = one_source && decoder.attentions().next().is_none_or(one_shape);
        if one_group && decoder.window.is_none_or(|window| window >= self.trained_positions) {
            decoder.attentions_mut().for_each(|attention| attention.slides = false);
        }
        if !decoder.attentions().any(|attention| attention.slides) {
            decoder.window = None;
        }
    }
}

/// The family and settings of a model, or of the text half of a multimodal one.
fn text_model(mut json: Value) -> Result<(&'static Family, Value), LoadError> {
    let named = |name: &str| Family::named(name).ok_or_else(|| LoadError::Architecture(name.to_owned()));
    let family = named(json["architectures"][0].as_str().or(json["model_type"].as_str()).unwrap_or("none named"))?;
    if !json["text_config"].is_object() {
        return Ok((family, json));
    }
    let mut text = json["text_config"].take();
    for key in ["bos_token_id", "quantization_config"] {
        if text[key].is_null() {
            text[key] = json[key].take();
        }
    }
    // A stored output projection is used either way, so this only says whether it may be absent.
    text["tie_word_embeddings"] = json!(json["tie_word_embeddings"] != false || text["tie_word_embeddings"] == true);
    Ok((text["model_type"].as_str().map_or(Ok(family), named)?, text))
}
