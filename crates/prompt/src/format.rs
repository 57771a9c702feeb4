use std::collections::BTreeSet;
use std::slice;
use std::sync::OnceLock;

use kvloom_api::{Conversation, Grammar, MarkedText, SamplingDefaults, Tools};
use serde_json::{Map, Value};

use crate::dialect::Dialect;
use crate::files::{read_json, read_settings, read_text};
use crate::grammar::Compiler;
use crate::sorter::THINK_TAGS;
use crate::template::ChatTemplate;
use crate::{FileError, Guide, ModelFiles, PromptError, Reasoning, Sorter, Tokenizer};

/// How one model reads and writes text. Workers of one process share it.
pub struct PromptFormat {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    eos_ids: Vec<u32>,
    sampling: SamplingDefaults,
    /// Made when it is first needed.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl PromptFormat {
    pub fn load(files: &ModelFiles) -> Result<PromptFormat, FileError> {
        let tokenizer = Tokenizer::load(&files.tokenizer)?;
        let settings = read_settings(files.tokenizer_config.as_deref())?;
        let special_tokens = special_tokens(&settings);
        let mut eos_ids = BTreeSet::new();
        eos_ids.extend(special_tokens.get("eos_token").and_then(|token| tokenizer.token_id(token.as_str()?)));
        eos_ids.extend(listed_eos_ids(&read_json(&files.config)?));
        eos_ids.extend(listed_eos_ids(&read_settings(files.generation_config.as_deref())?));
        let template = load_template(files, &settings, special_tokens)?;
        let sampling = files.generation_config.as_deref().map(read_json).transpose()?.unwrap_or_default();
        Ok(PromptFormat {
            tokenizer,
            template,
            eos_ids: eos_ids.into_iter().collect(),
            sampling,
            compiler: OnceLock::new(),
        })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every token that any of the model's files names as ending a reply.
    pub fn eos_ids(&self) -> &[u32] {
        &self.eos_ids
    }

    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.sampling
    }

    /// Takes milliseconds, and longer the first time.
    pub fn compile(&self, grammar: &Grammar) -> Result<Guide, PromptError> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer, &self.eos_ids));
        compiler.as_ref().map_err(|reason| PromptError::Grammar(reason.clone()))?.compile(grammar)
    }

    /// The grammar of a reply that must call one of `tools`.
    pub fn calls_only(&self, tools: &Tools) -> Grammar {
        self.dialect().calls_only(tools)
    }

    /// For the reply to a conversation that was rendered as `prompt`.
    pub fn reasoning(&self, prompt: &str) -> Reasoning {
        match self.template.as_ref().is_some_and(|template| template.mentions(THINK_TAGS[1])) {
            true if prompt.trim_end().ends_with(THINK_TAGS[0]) => Reasoning::Begun,
            true => Reasoning::Perhaps,
            false => Reasoning::Never,
        }
    }

    pub fn sorter(&self, tools: Option<&Tools>, reasoning: Reasoning) -> Sorter {
        Sorter::new(self.dialect(), tools, reasoning)
    }

    fn dialect(&self) -> Dialect {
        self.template.as_ref().map_or(Dialect::Tagged, |template| template.dialect)
    }

    pub fn render(&self, conversation: Conversation) -> Result<MarkedText, PromptError> {
        self.template.as_ref().ok_or(PromptError::NoTemplate)?.render(conversation)
    }
}

/// `chat_template.jinja` wins over the template in `tokenizer_config.json`.
fn load_template(
    files: &ModelFiles,
    settings: &Value,
    special_tokens: Map<String, Value>,
) -> Result<Option<ChatTemplate>, FileError> {
    let (path, source) = match (&files.chat_template, &files.tokenizer_config) {
        (Some(path), _) => (path, read_text(path)?.into()),
        (None, Some(path)) => (path, settings["chat_template"].clone()),
        (None, None) => return Ok(None),
    };
    ChatTemplate::new(&source, special_tokens, files.preprocessor_config.is_some())
        .map(Some)
        .map_err(|error| FileError::unreadable(path, format!("the chat template is not valid ({error})")))
}

/// A token is written as its text, or as an object that holds the text.
fn special_tokens(settings: &Value) -> Map<String, Value> {
    let entries = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    entries
        .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
        .collect()
}

/// `eos_token_id` is one id or a list.
fn listed_eos_ids(config: &Value) -> Vec<u32> {
    let value = &config["eos_token_id"];
    let ids = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
