//! A request with its API's spelling removed.

use serde_json::{Map, Value};

use crate::json::{Field, Object};
use crate::{ApiError, Options, limits};

#[derive(Debug)]
pub struct Request {
    /// `None` asks for whichever model is served.
    pub model: Option<String>,
    /// Never empty. Choice `c` of prompt `p` has the index `p * n + c`.
    pub prompts: Vec<Prompt>,
    /// Whether the tokenizer adds its own markers, such as a start token, to text.
    pub add_special_tokens: bool,
    /// Whether the reply needs [`crate::PromptInfo::text`].
    pub echo: bool,
    pub stream: bool,
    pub options: Options,
}

#[derive(Debug, PartialEq)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// What a chat template renders.
#[derive(Debug, Default, PartialEq)]
pub struct Conversation {
    /// Each has a string `role` and a string `content`.
    pub messages: Vec<Map<String, Value>>,
    /// Further template variables, `tools` among them.
    pub variables: Map<String, Value>,
    /// Open a turn for the assistant after the last message.
    pub add_generation_prompt: bool,
    /// End the prompt inside the last message, so that the model continues it.
    pub continue_final_message: bool,
}

impl Request {
    /// Reads the fields that all APIs spell alike.
    pub(crate) fn read(
        body: &Object,
        prompts: Vec<Prompt>,
        options: Options,
        adds_special_tokens_by_default: bool,
    ) -> Result<Request, ApiError> {
        if prompts.len() * options.n > limits::CHOICES {
            let (count, n, limit) = (prompts.len(), options.n, limits::CHOICES);
            let message = format!("{count} prompts with `n` = {n} ask for more than the limit of {limit} choices.");
            return Err(ApiError::bad_value("n", message));
        }
        let stream = body.flag("stream", false)?;
        if stream && body.count("prompt_logprobs", 0..=usize::MAX)?.is_some_and(|count| count > 0) {
            return Err(ApiError::bad_value("prompt_logprobs", "`prompt_logprobs` cannot be used with `stream`."));
        }
        Ok(Request {
            model: body.read("model", Field::string)?.filter(|model| !model.is_empty()),
            prompts,
            add_special_tokens: body.flag("add_special_tokens", adds_special_tokens_by_default)?,
            echo: false,
            stream,
            options,
        })
    }
}
