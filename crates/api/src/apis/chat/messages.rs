//! Chat's messages, with the fields beside the text that templates read.

use crate::json::{Field, Object};
use crate::request::conversation::turns;
use crate::request::message::{Message, parts};
use crate::request::tools::past_call;
use crate::{ApiError, Conversation, limits};

pub(crate) fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    Conversation::read(body, turns(&body.require("messages")?, message)?, false)
}

fn message(source: &Object) -> Result<Message, ApiError> {
    let role = source.require("role")?.string()?;
    let mut message = Message::new(&role, source.read("content", parts)?.unwrap_or_default());
    for name in ["name", "tool_call_id"] {
        if let Some(text) = source.read(name, Field::string)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    let call = |call: &Field| {
        let call = call.object()?;
        past_call(call.get("id"), &call.require("function")?.object()?, "arguments")
    };
    let calls = source.read("tool_calls", |calls| calls.list(limits::MESSAGES)?.iter().map(call).collect())?;
    let reasoning = source.read("reasoning", Field::string)?.or(source.read("reasoning_content", Field::string)?);
    Ok(message.with(reasoning, calls.unwrap_or_default()))
}
