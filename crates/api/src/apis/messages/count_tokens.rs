//! The length of the prompt that a messages request would make.

use serde_json::json;

use crate::apis::tokenize::Tokenize;
use crate::json::Object;
use crate::{ApiError, Prompt};

pub const PATH: &str = "/v1/messages/count_tokens";

pub fn parse(body: &[u8]) -> Result<Tokenize, ApiError> {
    let body = Object::from_body(body)?;
    Tokenize::read(&body, Prompt::Chat(super::turns::conversation(&body)?.0))
}

pub fn reply(count: usize) -> String {
    json!({"input_tokens": count, "context_management": {"original_input_tokens": count}}).to_string()
}
