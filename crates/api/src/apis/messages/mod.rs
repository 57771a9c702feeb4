//! `/v1/messages`, Anthropic's API.

pub mod count_tokens;
mod reply;
mod turns;

pub(crate) use reply::ID_PREFIX;
use reply::MessagesReply;
pub(crate) use reply::error_response;
pub use turns::BILLING_BLOCK;

use crate::json::{Field, Object};
use crate::request::options::stop_strings;
use crate::{ApiError, Conversation, MaxTokens, Options, Prompt, Reply, Request};

pub(crate) fn parse(body: &Object) -> Result<(Request, Box<dyn Reply>), ApiError> {
    let prompt = Prompt::Chat(conversation(body)?);
    body.require("max_tokens")?;
    let mut options = Options::read(body, MaxTokens::read(body, "max_tokens", 1)?, None)?.for_one_choice();
    if let Some(strings) = body.read("stop_sequences", stop_strings)? {
        options.stop.strings = strings;
    }
    Ok((Request::read(body, "messages", vec![prompt], options)?, Box::new(MessagesReply::new(body)?)))
}

fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    let messages = turns::messages(body)?;
    let is_open = |fields: &serde_json::Map<_, _>| fields["role"] == "assistant" && !fields.contains_key("tool_calls");
    let unfinished = messages.last().is_some_and(|last| is_open(&last.fields));
    let mut conversation = Conversation::read(body, messages, unfinished)?;
    if let Some(thinking) = body.read("thinking", Field::object)? {
        let enabled = thinking.require("type")?.string()? != "disabled";
        conversation.variables.entry("enable_thinking").or_insert(enabled.into());
    }
    Ok(conversation)
}
