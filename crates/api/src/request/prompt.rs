//! One prompt of a request, in the form in which it came.

use crate::json::Object;
use crate::{ApiError, Conversation};

#[derive(Debug, PartialEq)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl Prompt {
    pub(crate) fn adds_special_tokens(&self, body: &Object) -> Result<bool, ApiError> {
        // A template writes the special tokens that the model expects.
        body.flag("add_special_tokens", !matches!(self, Prompt::Chat(_)))
    }
}

/// The prompt of a generate request.
pub(crate) fn token_ids(body: &Object) -> Result<Vec<u32>, ApiError> {
    let field = body.require("token_ids")?;
    let ids = field.token_ids()?;
    if ids.is_empty() { Err(field.invalid("must not be empty")) } else { Ok(ids) }
}
