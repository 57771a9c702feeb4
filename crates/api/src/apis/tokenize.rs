//! `/tokenize` and `/detokenize`.

use serde_json::json;

use crate::apis::chat;
use crate::json::{Object, to_json};
use crate::request::model;
use crate::request::unsupported;
use crate::{ApiError, Media, Prompt, limits};

/// A request for the tokens of one prompt.
#[derive(Debug)]
pub struct Tokenize {
    /// `None` asks for whichever model is served.
    pub model: Option<String>,
    pub prompt: Prompt,
    pub media: Media,
    pub add_special_tokens: bool,
    /// Whether the reply spells each token as the vocabulary does.
    pub spelled: bool,
}

impl Tokenize {
    pub const PATH: &str = "/tokenize";

    pub fn parse(body: &[u8]) -> Result<Tokenize, ApiError> {
        let body = Object::from_body(body)?;
        let prompt = match body.get("messages") {
            Some(_) => Prompt::Chat(chat::conversation(&body)?.0),
            None => Prompt::Text(body.require("prompt")?.string()?),
        };
        Tokenize::read(&body, prompt)
    }

    pub(crate) fn read(body: &Object, mut prompt: Prompt) -> Result<Tokenize, ApiError> {
        unsupported::refuse_prompt_features(body)?;
        Ok(Tokenize {
            model: model(body)?,
            add_special_tokens: prompt.adds_special_tokens(body)?,
            spelled: body.flag("return_token_strs", false)?,
            media: Media::read(body, &mut prompt)?,
            prompt,
        })
    }

    /// Written straight from its arguments: a tree of millions of values would take many times the text's size.
    pub fn reply(tokens: &[u32], spellings: Option<impl serde::Serialize>, max_model_len: usize) -> String {
        let (count, tokens, spellings) = (tokens.len(), to_json(&tokens), to_json(&spellings));
        format!(r#"{{"count":{count},"max_model_len":{max_model_len},"tokens":{tokens},"token_strs":{spellings}}}"#)
    }
}

/// A request for the text of some tokens.
#[derive(Debug)]
pub struct Detokenize {
    /// `None` asks for whichever model is served.
    pub model: Option<String>,
    pub tokens: Vec<u32>,
}

impl Detokenize {
    pub const PATH: &str = "/detokenize";

    pub fn parse(body: &[u8]) -> Result<Detokenize, ApiError> {
        let body = Object::from_body(body)?;
        let field = body.require("tokens")?;
        let tokens = field.token_ids()?;
        if tokens.len() > limits::DETOKENIZE_TOKENS {
            return Err(field.too_many(limits::DETOKENIZE_TOKENS));
        }
        Ok(Detokenize { model: model(&body)?, tokens })
    }

    pub fn reply(text: &str) -> String {
        json!({"prompt": text}).to_string()
    }
}
