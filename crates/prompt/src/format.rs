use std::collections::BTreeSet;
use std::slice;

use kvloom_api::{Conversation, MarkedText};
use serde_json::{Map, Value};

use crate::files::{read_json, read_settings, read_text};
use crate::template::ChatTemplate;
use crate::{FileError, ModelFiles, PromptError, Tokenizer};

/// How one model reads and writes text. Workers of one process share it.
pub struct PromptFormat {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    eos_ids: Vec<u32>,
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
        Ok(PromptFormat { tokenizer, template, eos_ids: eos_ids.into_iter().collect() })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every token that any of the model's files names as ending a reply.
    pub fn eos_ids(&self) -> &[u32] {
        &self.eos_ids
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
