//! Input items as chat's messages. An assistant's reasoning, text and calls are items of their own, and one message.

use crate::json::{Field, Object};
use crate::request::content::{left_out, parts, texts};
use crate::request::history::History;
use crate::request::message::Message;
use crate::request::tools::{Catalog, past_arguments, past_call, past_custom_call, past_function_call};
use crate::request::unsupported;
use crate::{ApiError, Conversation, Structure, limits};

/// Where the calls of built-in and hosted tools keep their arguments, as an object.
const ARGUMENTS: [&str; 3] = ["arguments", "action", "operation"];
/// Where they keep a lone argument.
const LONE_ARGUMENTS: [&str; 3] = ["actions", "queries", "code"];
/// Where a hosted tool's call keeps its result.
const RESULTS: [&str; 4] = ["output", "outputs", "results", "error"];

pub(super) struct Input {
    pub(super) conversation: Conversation,
    pub(super) catalog: Catalog,
    /// Present if an item has set the reply's form, in place of the request's own.
    pub(super) structure: Option<Option<Structure>>,
}

impl Input {
    pub(super) fn read(body: &Object, items: &[Field]) -> Result<Input, ApiError> {
        let (mut history, mut structure, mut unfinished) = (History::new(body)?, None, false);
        history.tell(body.read("instructions", Field::string)?.unwrap_or_default());
        for item in items {
            let item = item.object()?;
            let kind = item.read("type", Field::string)?.unwrap_or_else(|| "message".into());
            read_item(&kind, &item, &mut history)?;
            if kind == "configuration_update" && item.get("text").is_some() {
                structure = Some(Structure::read(&item)?);
            }
            let cut_short =
                item.get("status").is_some_and(|status| status.one_of(&["in_progress", "incomplete"]).is_ok());
            unfinished = kind == "message" && cut_short;
        }
        unfinished &= history.ends_in_assistant_text();
        let (conversation, catalog) = history.finish(body, "input", unfinished)?;
        Ok(Input { conversation, catalog, structure })
    }
}

fn read_item(kind: &str, item: &Object, history: &mut History) -> Result<(), ApiError> {
    let call_id = item.read("call_id", Field::string)?;
    match kind {
        "message" => message(item, history)?,
        "reasoning" => {
            let text = item.read("content", texts)?.unwrap_or_default().concat();
            if !text.is_empty() {
                history.end_spoken_turn();
                history.reasoning(&text);
            }
        }
        "function_call" => history.call(past_function_call(call_id, item, "arguments")?),
        "custom_tool_call" => history.call(past_custom_call(call_id, item)?),
        "additional_tools" | "tool_search_output" => {
            let text = history.catalog.add_all(&item.require("tools")?)?;
            match call_id {
                Some(id) => history.text_result(id, text),
                None => history.tell(text),
            }
        }
        "configuration_update" => {
            history.configure(item)?;
            item.read("tools", |update| update_tools(&update.object()?, history))?;
        }
        "current_time_reminder" => history.tell(format!("The time is {}.", item.require("current_time")?.string()?)),
        // The first stands for earlier turns in a form that only OpenAI can read. The second asks for such an item.
        "compaction" | "compaction_trigger" => return Err(unsupported::kind(&item.require("type")?)),
        "computer_call_output" => history.text_result(call_id.unwrap_or_default(), left_out("A screenshot")),
        _ if kind.ends_with("_output") => {
            // The older shell tool names its call by `id`.
            let id = call_id.or(item.read("id", Field::string)?).unwrap_or_default();
            let output =
                if kind == "function_call_output" { Some(item.require("output")?) } else { item.get("output") };
            history.result(id, output.or(item.get("result")))?;
        }
        _ if kind.ends_with("_call") || call_id.is_some() => other_call(kind, call_id, item, history)?,
        // Such as a message from another agent.
        _ if item.get("content").is_some_and(|content| content.text().starts_with(['"', '['])) => {
            history.push(Some(Message::new("user", parts(&item.require("content")?)?)));
        }
        _ => {}
    }
    Ok(())
}

fn message(item: &Object, history: &mut History) -> Result<(), ApiError> {
    let role = item.require("role")?.one_of(&["user", "assistant", "system", "developer"])?;
    let parts = parts(&item.require("content")?)?;
    if role == "assistant" {
        history.end_spoken_turn();
        history.assistant_parts(parts);
    } else {
        history.push(Message::unbilled(role, parts));
    }
    Ok(())
}

/// The call of a built-in tool has a `call_id`, by which a later item answers it. That of a hosted tool holds its own
/// result, and tells the model nothing if the result was not sent.
fn other_call(kind: &str, call_id: Option<String>, item: &Object, history: &mut History) -> Result<(), ApiError> {
    let result = RESULTS.iter().find_map(|name| item.get(name));
    if call_id.is_none() && result.is_none() {
        return Ok(());
    }
    let id = call_id.or(item.read("id", Field::string)?).unwrap_or_default();
    let name = item.read("name", Field::string)?.unwrap_or_else(|| kind.trim_end_matches("_call").into());
    let arguments = match LONE_ARGUMENTS.iter().find_map(|&name| Some((name, item.get(name)?))) {
        Some((name, argument)) => serde_json::json!({name: argument.free_form()?}),
        None => past_arguments(ARGUMENTS.iter().find_map(|name| item.get(name)))?,
    };
    history.call(past_call(Some(id.clone()), name, arguments));
    result.inspect(|result| history.hosted_result(id, result));
    Ok(())
}

fn update_tools(update: &Object, history: &mut History) -> Result<(), ApiError> {
    let (catalog, mut lines) = (&mut history.catalog, Vec::new());
    let list = |name| update.read(name, |list| list.list(limits::TOOLS)).map(Option::unwrap_or_default);
    if update.get("replace").is_some() {
        lines.push(catalog.withdraw(None)?);
    }
    for reference in list("remove")? {
        lines.push(catalog.withdraw(Some(&reference.object()?))?);
    }
    for entry in list("add")?.iter().chain(&list("replace")?) {
        lines.push(catalog.enable(entry)?);
    }
    lines.retain(|line| !line.is_empty());
    history.tell(lines.join("\n"));
    Ok(())
}
