//! Rewrites messages so that a template loses nothing of them. What it cannot render itself becomes plain content.

use serde_json::{Map, Value, json};

use super::support::{Support, ToolList};
use super::{merge, to_json};
use crate::calls::Dialect;

pub(super) type Message = Map<String, Value>;

pub(super) fn adapt(messages: &mut Vec<Message>, tools: &mut [Value], support: &Support, dialect: &Dialect) {
    for message in messages.iter_mut() {
        if !support.developer_role && message["role"] == "developer" {
            message["role"] = "system".into();
        }
        // gpt-oss's template refuses a call that comes with both.
        let has_preamble = dialect.is_harmony() && message.contains_key("tool_calls") && message["content"] != "";
        if let Some(reasoning) = message.get("reasoning").filter(|_| support.thinking_field && !has_preamble).cloned() {
            message.entry("thinking").or_insert(reasoning);
        }
        if !support.calls {
            inline_calls(message, dialect);
        } else if !support.text_arguments {
            drop_botched_arguments(message);
        }
    }
    if !support.results {
        inline_results(messages);
    }
    merge::instructions(messages, support);
    if !tools.is_empty() {
        offer_tools(messages, tools, support, dialect);
    }
    merge::turns(messages, support);
}

fn offer_tools(messages: &mut Vec<Message>, tools: &mut [Value], support: &Support, dialect: &Dialect) {
    let functions = tools.iter_mut().filter_map(|tool| tool.get_mut("function"));
    match support.tools {
        ToolList::Variable if support.needs_descriptions => {
            functions
                .filter_map(Value::as_object_mut)
                .for_each(|function| _ = function.entry("description").or_insert(json!("")));
        }
        ToolList::Variable => {}
        ToolList::SystemField => {
            let list = to_json(&functions.map(|function| function.clone()).collect());
            system_message(messages).insert("tools".into(), list.into());
        }
        ToolList::Nowhere => explain_tools(system_message(messages), functions.map(|function| &*function), dialect),
    }
}

/// A call that was cut off or botched must not make the rest of its conversation fail.
fn drop_botched_arguments(message: &mut Message) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    let arguments = calls.filter_map(|call| call.pointer_mut("/function/arguments"));
    arguments.filter(|arguments| !arguments.is_object()).for_each(|arguments| *arguments = json!({}));
}

/// Writes a message's calls into its content, as the model wrote them.
fn inline_calls(message: &mut Message, dialect: &Dialect) {
    let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { return };
    let calls = calls.iter().map(|call| &call["function"]);
    let calls = dialect.write(calls.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"])));
    append(message, "\n", &calls);
}

/// Makes one user turn of each run of results and of the user's message after it, since roles may have to alternate.
fn inline_results(messages: &mut Vec<Message>) {
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        let is_result = message["role"] == "tool";
        if is_result {
            message["role"] = "user".into();
            let content = std::mem::replace(&mut message["content"], "<tool_response>\n".into());
            extend(&mut message, content);
            append(&mut message, "", "\n</tool_response>");
        }
        match messages.last_mut() {
            Some(last) if follows_result && message["role"] == "user" => {
                append(last, "", "\n");
                extend(last, message["content"].take());
            }
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
}

/// The first message, which is made if it is not the system's.
fn system_message(messages: &mut Vec<Message>) -> &mut Message {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        let has_parts = messages.first().is_some_and(|first| first["content"].is_array());
        let content = if has_parts { json!([]) } else { json!("") };
        messages.insert(0, Message::from_iter([("role".into(), "system".into()), ("content".into(), content)]));
    }
    &mut messages[0]
}

fn explain_tools<'a>(system: &mut Message, functions: impl Iterator<Item = &'a Value>, dialect: &Dialect) {
    let list: String = functions.map(|function| format!("{function}\n")).collect();
    let lesson = format!(
        "You can call these functions:\n{list}\nTo call one, reply in this form:\n{}\n\
         Its result will follow in <tool_response> tags.",
        dialect.write([("NAME", &json!({"KEY": "VALUE"}))].into_iter())
    );
    append(system, "\n\n", &lesson);
}

/// Adds `text` to a message's content, after `gap` if it has any.
pub(super) fn append(message: &mut Message, gap: &str, text: &str) {
    let gap = if message["content"] == "" { "" } else { gap };
    extend(message, format!("{gap}{text}").into());
}

/// Joins two contents, each a string or a list of parts.
pub(super) fn extend(message: &mut Message, more: Value) {
    let parts = |content| if let Value::Array(parts) = content { parts } else { vec![text_part(content)] };
    message["content"] = match (message["content"].take(), more) {
        (Value::String(text), Value::String(more)) => (text + &more).into(),
        (content, more) => {
            let mut all = parts(content);
            all.extend(parts(more));
            all.into()
        }
    };
}

fn text_part(text: impl Into<Value>) -> Value {
    json!({"type": "text", "text": text.into()})
}

/// `images` has the message of each, and the byte of its content that it stands before, in order.
pub(super) fn into_parts(messages: &mut [Message], images: impl Iterator<Item = (usize, usize)>) {
    let mut images = images.peekable();
    for (index, message) in messages.iter_mut().enumerate() {
        let (content, mut parts, mut done) = (message["content"].as_str().unwrap_or_default(), Vec::new(), 0);
        while let Some((_, at)) = images.next_if(|&(message, _)| message == index) {
            parts.extend((done < at).then(|| text_part(&content[done..at])));
            parts.push(json!({"type": "image"}));
            done = at;
        }
        if done < content.len() || parts.is_empty() {
            parts.push(text_part(&content[done..]));
        }
        message["content"] = parts.into();
    }
}
