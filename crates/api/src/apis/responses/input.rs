//! Input items as chat's messages. An assistant's reasoning, text and calls are items of their own, and one message.

use serde_json::Value;

use crate::json::{Field, Object};
use crate::request::conversation::turns;
use crate::request::message::{Message, parts, texts};
use crate::request::tools::past_call;
use crate::request::unsupported;
use crate::{ApiError, Conversation};

enum Item {
    /// With whether it is an output that was cut short and is sent back.
    Message(Box<Message>, bool),
    Reasoning(String),
    Call(Value),
}

pub(super) fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    let input = body.require("input")?;
    let items = if input.is_string() {
        vec![Item::Message(Message::plain("user", input.string()?).into(), false)]
    } else {
        turns(&input, item)?
    };
    let unfinished = matches!(items.last(), Some(Item::Message(_, true)));
    let instructions = body.read("instructions", Field::string)?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::plain("system", text)));
    let mut items = items.into_iter().peekable();
    while items.peek().is_some() {
        let reasoning = items.next_if_map(|item| if let Item::Reasoning(text) = item { Ok(text) } else { Err(item) });
        let message = items.next_if_map(|item| match item {
            Item::Message(message, _) if reasoning.is_none() || message.fields["role"] == "assistant" => Ok(*message),
            other => Err(other),
        });
        let message = message.unwrap_or_else(|| Message::plain("assistant", String::new()));
        let is_assistant = message.fields["role"] == "assistant";
        let call = || {
            items.next_if_map(|item| match item {
                Item::Call(call) if is_assistant => Ok(call),
                other => Err(other),
            })
        };
        messages.push(message.with(reasoning, std::iter::from_fn(call).collect()));
    }
    Conversation::read(body, messages, unfinished)
}

fn item(item: &Object) -> Result<Item, ApiError> {
    let Some(kind) = item.get("type") else { return message(item) };
    match kind.string()?.as_str() {
        "message" => message(item),
        "reasoning" => Ok(Item::Reasoning(item.read("content", texts)?.unwrap_or_default().concat())),
        "function_call" => Ok(Item::Call(past_call(item.get("call_id"), item, "arguments")?)),
        "function_call_output" => {
            let (id, output) = (item.require("call_id")?.string()?, parts(&item.require("output")?)?);
            Ok(Item::Message(Message::tool_result(id, output).into(), false))
        }
        _ => Err(unsupported::kind(&kind)),
    }
}

fn message(item: &Object) -> Result<Item, ApiError> {
    let role = item.require("role")?.one_of(&["user", "assistant", "system", "developer"])?;
    let cut_short = matches!(item.read("status", Field::string)?.as_deref(), Some("in_progress" | "incomplete"));
    Ok(Item::Message(Message::new(role, parts(&item.require("content")?)?).into(), role == "assistant" && cut_short))
}
