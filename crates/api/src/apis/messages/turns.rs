//! Anthropic's turns as chat's messages. A turn holds its tools' results, where chat has a message for each.

use crate::json::{Field, Object};
use crate::request::conversation::turns;
use crate::request::message::{Message, part, parts};
use crate::request::tools::past_call;
use crate::{ApiError, limits};

/// Starts a system block that some clients change in every request, which would make every prefix miss the cache.
pub const BILLING_BLOCK: &str = "x-anthropic-billing-header";

pub(super) fn messages(body: &Object) -> Result<Vec<Message>, ApiError> {
    let system = body.read("system", system)?.flatten();
    Ok(system.into_iter().chain(turns(&body.require("messages")?, turn)?.into_iter().flatten()).collect())
}

fn turn(turn: &Object) -> Result<Vec<Message>, ApiError> {
    let role = turn.require("role")?.one_of(&["user", "assistant", "system"])?;
    let content = turn.require("content")?;
    if role == "system" {
        return Ok(Vec::from_iter(system(&content)?));
    }
    if !content.text().starts_with('[') {
        return Ok(vec![Message::new(role, parts(&content)?)]);
    }
    let (mut messages, mut own, mut calls, mut reasoning) = (Vec::new(), Vec::new(), Vec::new(), None::<String>);
    for field in content.list(limits::MESSAGES)? {
        let block = field.object().unwrap_or_default();
        match block.read("type", Field::string)?.as_deref() {
            Some("tool_use") => calls.push(past_call(block.get("id"), &block, "input")?),
            Some("tool_result") => {
                let (id, result) = (block.require("tool_use_id")?.string()?, block.read("content", parts)?);
                messages.push(Message::tool_result(id, result.unwrap_or_default()));
            }
            Some("thinking") => *reasoning.get_or_insert_default() += &block.require("thinking")?.string()?,
            Some("redacted_thinking") => {}
            _ => own.push(part(&field)?),
        }
    }
    if messages.is_empty() || !own.is_empty() || !calls.is_empty() {
        messages.push(Message::new(role, own).with(reasoning, calls));
    }
    Ok(messages)
}

fn system(content: &Field) -> Result<Option<Message>, ApiError> {
    let mut parts = parts(content)?;
    parts.retain(|part| !part.text.is_empty() && (content.is_string() || !part.text.starts_with(BILLING_BLOCK)));
    Ok((!parts.is_empty()).then(|| Message::new("system", parts)))
}
