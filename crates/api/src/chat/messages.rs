//! Chat's messages, with the fields beside the text that templates read.

use serde_json::Value;

use crate::conversation::turns;
use crate::json::{Field, Object};
use crate::message::{Message, parts};
use crate::{ApiError, Conversation, limits};

pub(crate) fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    Conversation::read(body, turns(&body.require("messages")?, message)?, false)
}

fn message(source: &Object) -> Result<Message, ApiError> {
    let role = source.require("role")?.string()?;
    let mut message = Message::new(&role, source.read("content", parts)?.unwrap_or_default());
    for name in ["name", "tool_call_id", "reasoning", "reasoning_content"] {
        if let Some(text) = source.read(name, Field::string)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    if let Some(calls) = source.get("tool_calls") {
        let calls = calls.list(limits::MESSAGES)?.iter().map(tool_call).collect::<Result<Vec<_>, _>>()?;
        // Templates test for the key, not for its length.
        if !calls.is_empty() {
            message.fields.insert("tool_calls".into(), calls.into());
        }
    }
    Ok(message)
}

/// The wire carries a call's arguments as JSON in a string, but templates expect them parsed.
fn tool_call(field: &Field) -> Result<Value, ApiError> {
    let mut call = field.free_form()?;
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
    {
        *arguments = parsed;
    }
    Ok(call)
}
