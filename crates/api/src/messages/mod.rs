//! `/v1/messages`, Anthropic's API.

pub mod count_tokens;
mod reply;

use reply::MessagesReply;
pub(crate) use reply::error_response;

use crate::conversation::turns;
use crate::json::{Field, Object};
use crate::message::{Message, parts};
use crate::options::stop_strings;
use crate::{ApiError, Conversation, MaxTokens, Options, Prompt, Reply, Request, unsupported};

pub(crate) const ID_PREFIX: &str = "msg_";

/// Starts a system block that some clients change in every request, which would make every prefix miss the cache.
pub const BILLING_BLOCK: &str = "x-anthropic-billing-header";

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
    refuse(body)?;
    let system = body.read("system", system)?.flatten();
    let turns = turns(&body.require("messages")?, turn)?;
    let messages: Vec<_> = system.into_iter().chain(turns.into_iter().flatten()).collect();
    let unfinished = messages.last().is_some_and(|last| last.fields["role"] == "assistant");
    Conversation::read(body, messages, unfinished)
}

fn refuse(body: &Object) -> Result<(), ApiError> {
    unsupported::refuse_switches(body, &[("tools", "tool use"), ("output_format", "structured output")])?;
    unsupported::refuse_forced_call(body.read("tool_choice", Field::object)?.and_then(|choice| choice.get("type")))?;
    let format = body.read("output_config", Field::object)?.and_then(|config| config.get("format"));
    unsupported::refuse_structured_output(format)
}

fn turn(turn: &Object) -> Result<Option<Message>, ApiError> {
    let role = turn.require("role")?.one_of(&["user", "assistant", "system"])?;
    let content = turn.require("content")?;
    if role == "system" { system(&content) } else { Ok(Some(Message::new(role, parts(&content)?))) }
}

fn system(content: &Field) -> Result<Option<Message>, ApiError> {
    let mut parts = parts(content)?;
    parts.retain(|part| !part.text.is_empty() && (content.is_string() || !part.text.starts_with(BILLING_BLOCK)));
    Ok((!parts.is_empty()).then(|| Message::new("system", parts)))
}
