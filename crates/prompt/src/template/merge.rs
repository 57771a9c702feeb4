//! Joins messages that a template would refuse or drop where they stand. Nothing moves past another message, so each
//! prompt of a conversation still starts as the one before did.

use super::history::{Message, append, extend};
use super::support::Support;

fn is_instruction(message: &Message) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

/// For a template that takes only one system message: joins those at the start, and gives later ones to the user.
pub(super) fn instructions(messages: &mut Vec<Message>, support: &Support) {
    if !support.later_system {
        join_where(messages, |first, second| is_instruction(first) && is_instruction(second));
        let later = messages.iter_mut().skip(1).filter(|message| is_instruction(message));
        later.for_each(|message| message["role"] = "user".into());
    }
}

/// For a template that has no system role, or whose roles must alternate.
pub(super) fn turns(messages: &mut Vec<Message>, support: &Support) {
    if !support.system_role
        && let Some(first) =
            messages.first_mut().filter(|first| first["role"] == "system" && !first.contains_key("tools"))
    {
        first["role"] = "user".into();
        if messages.get(1).is_some_and(|second| second["role"] == "user") {
            let second = messages.remove(1);
            join(&mut messages[0], second);
        }
    }
    join_where(messages, |first, second| match (first["role"].as_str(), second["role"].as_str()) {
        (Some("user"), Some("user")) => !support.repeated_roles,
        (Some("assistant"), Some("assistant")) => !support.repeated_roles && !first.contains_key("tool_calls"),
        (Some("tool"), Some("user")) => !support.user_after_result,
        _ => false,
    });
}

fn join_where(messages: &mut Vec<Message>, must_join: impl Fn(&Message, &Message) -> bool) {
    for message in std::mem::take(messages) {
        match messages.last_mut() {
            Some(last) if must_join(last, &message) => join(last, message),
            _ => messages.push(message),
        }
    }
}

/// A blank line goes between the contents. Of other fields, `first` takes those that it lacks.
fn join(first: &mut Message, mut second: Message) {
    let content = second["content"].take();
    if content != "" {
        append(first, "", if first["content"] == "" { "" } else { "\n\n" });
        extend(first, content);
    }
    second.into_iter().for_each(|(field, value)| _ = first.entry(field).or_insert(value));
}
