//! Chat's messages, with the fields beside the text that templates read.

use serde_json::Value;

use crate::json::{Field, Object};
use crate::request::content::{Part, parts, result_parts};
use crate::request::conversation::turns;
use crate::request::history::History;
use crate::request::message::Message;
use crate::request::tools::{Catalog, past_custom_call, past_function_call};
use crate::{ApiError, Conversation, limits};

pub(crate) fn conversation(body: &Object) -> Result<(Conversation, Catalog), ApiError> {
    let mut history = History::new(body)?;
    for turn in turns(&body.require("messages")?)? {
        let message = message(&turn.object()?, &mut history.catalog)?;
        history.push(message);
    }
    history.finish(body, "messages", false)
}

fn message(source: &Object, catalog: &mut Catalog) -> Result<Option<Message>, ApiError> {
    let role = source.require("role")?.string()?;
    // `function` is the older name of the role.
    let role = if role == "function" { "tool" } else { &role };
    let content = match source.get("content") {
        Some(content) if role == "tool" => result_parts(&content, catalog)?,
        Some(content) => parts(&content)?,
        None => Vec::from_iter(source.read("refusal", Field::string)?.map(Part::plain)),
    };
    let Some(mut message) = Message::unbilled(role, content) else { return Ok(None) };
    for name in ["name", "tool_call_id"] {
        if let Some(text) = source.read(name, Field::string)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    let calls = source.read("tool_calls", |calls| calls.list(limits::MESSAGES)?.iter().map(call).collect())?;
    let mut calls: Vec<_> = calls.unwrap_or_default();
    calls.extend(source.read("function_call", |call| past_function_call(None, &call.object()?, "arguments"))?);
    let reasoning = source.read("reasoning", Field::string)?.or(source.read("reasoning_content", Field::string)?);
    Ok(Some(message.with(reasoning, calls)))
}

fn call(field: &Field) -> Result<Value, ApiError> {
    let call = field.object()?;
    let id = call.read("id", Field::string)?;
    match call.read("custom", Field::object)? {
        Some(custom) => past_custom_call(id, &custom),
        None => past_function_call(id, &call.require("function")?.object()?, "arguments"),
    }
}
