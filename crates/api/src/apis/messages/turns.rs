//! Anthropic's turns as chat's messages. A turn holds its tools' results, where chat has a message for each.

use crate::json::{Field, Object};
use crate::request::content::{part, parts};
use crate::request::conversation::turns;
use crate::request::history::History;
use crate::request::message::Message;
use crate::request::tools::{Catalog, past_function_call};
use crate::{ApiError, Conversation, limits};

pub(super) fn conversation(body: &Object) -> Result<(Conversation, Catalog), ApiError> {
    let mut history = History::new(body)?;
    body.read("system", |content| system(content, true, &mut history))?;
    let turns = turns(&body.require("messages")?)?;
    let role = |turn: &Object| turn.require("role")?.one_of(&["user", "assistant", "system"]);
    let last_user = turns.iter().rposition(|turn| turn.object().and_then(|turn| role(&turn)) == Ok("user"));
    for (index, turn) in turns.iter().enumerate() {
        let turn = turn.object()?;
        match role(&turn)? {
            "system" => {
                let expires = turn.read("clear_at", Field::string)?.is_some_and(|time| time == "next_user_message");
                history.configure(&turn)?;
                turn.read("content", |content| system(content, !(expires && last_user > Some(index)), &mut history))?;
            }
            role => blocks(role, &turn.require("content")?, &mut history)?,
        }
    }
    let unfinished = history.ends_in_assistant_text();
    history.finish(body, "messages", unfinished)
}

fn blocks(role: &str, content: &Field, history: &mut History) -> Result<(), ApiError> {
    if !content.text().starts_with('[') {
        history.push(Some(Message::new(role, parts(content)?)));
        return Ok(());
    }
    // A user's own parts follow the results, which must come straight after their calls.
    let (mut own, mut has_results) = (Vec::new(), false);
    for field in content.list(limits::MESSAGES)? {
        let block = field.object().unwrap_or_default();
        match block.kind().as_str() {
            "thinking" => history.reasoning(&block.require("thinking")?.string()?),
            "redacted_thinking" => {}
            "compaction" => {
                if let Some(summary) = block.read("content", Field::string)? {
                    history.summarize(summary);
                    (own, has_results) = (Vec::new(), true);
                }
                for change in block.read("tool_changes", |list| list.list(limits::MESSAGES))?.unwrap_or_default() {
                    tool_change(&change.object()?, history)?;
                }
            }
            kind if kind.ends_with("tool_use") => {
                history.call(past_function_call(block.read("id", Field::string)?, &block, "input")?);
            }
            kind if kind.ends_with("tool_result") => {
                let id = block.require("tool_use_id")?.string()?;
                match block.get("content") {
                    Some(content) if !matches!(kind, "tool_result" | "mcp_tool_result") => {
                        history.hosted_result(id, &content)
                    }
                    content => history.result(id, content)?,
                }
                has_results = true;
            }
            _ if role == "assistant" => part(&field)?.into_iter().for_each(|part| history.assistant_parts([part])),
            _ => own.extend(part(&field)?),
        }
    }
    if role == "assistant" && !has_results {
        history.assistant_parts([]);
    }
    history.push((role == "user" && !(has_results && own.is_empty())).then(|| Message::new(role, own)));
    Ok(())
}

/// Changes to the tools hold even if the text is no longer `shown`.
fn system(content: &Field, shown: bool, history: &mut History) -> Result<(), ApiError> {
    let mut parts = parts(content)?;
    parts.retain(|part| shown && !part.is_empty());
    if !parts.is_empty() {
        history.push(Message::unbilled("system", parts));
    }
    let blocks = content.list(limits::MESSAGES).unwrap_or_default();
    blocks.iter().try_for_each(|block| tool_change(&block.object().unwrap_or_default(), history))
}

fn tool_change(block: &Object, history: &mut History) -> Result<(), ApiError> {
    let text = match block.kind().as_str() {
        "tool_addition" => history.catalog.enable(&block.require("tool")?)?,
        "tool_removal" => history.catalog.withdraw(Some(&block.require("tool")?.object()?))?,
        _ => return Ok(()),
    };
    history.tell(text);
    Ok(())
}
