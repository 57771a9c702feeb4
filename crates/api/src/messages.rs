//! Chat messages, reduced to the form that chat templates expect.

use serde_json::{Map, Value};

use crate::error::excerpt;
use crate::json::{Field, Object};
use crate::{ApiError, Conversation, limits, unsupported};

pub(crate) fn conversation(body: &Object) -> Result<Conversation, ApiError> {
    let list = body.require("messages")?;
    let messages = list.list(limits::MESSAGES)?.iter().map(message).collect::<Result<Vec<_>, _>>()?;
    if messages.is_empty() {
        return Err(list.invalid("must not be empty"));
    }
    let continue_final_message = body.flag("continue_final_message", false)?;
    let add_generation_prompt = body.flag("add_generation_prompt", !continue_final_message)?;
    if continue_final_message && add_generation_prompt {
        let message = "`continue_final_message` and `add_generation_prompt` cannot both be true.";
        return Err(ApiError::bad_value("continue_final_message", message));
    }
    Ok(Conversation { messages, variables: variables(body)?, add_generation_prompt, continue_final_message })
}

fn variables(body: &Object) -> Result<Map<String, Value>, ApiError> {
    let mut variables = Map::new();
    if let Some(field) = body.get("chat_template_kwargs") {
        let Value::Object(kwargs) = field.template_value()? else { return Err(field.wrong_type("a JSON object")) };
        variables = kwargs;
    }
    for name in ["tools", "documents"] {
        if let Some(field) = body.get(name) {
            let list @ Value::Array(_) = field.template_value()? else { return Err(field.wrong_type("a list")) };
            variables.insert(name.into(), list);
        }
    }
    Ok(variables)
}

fn message(field: &Field) -> Result<Map<String, Value>, ApiError> {
    let source = field.object()?;
    let mut message = Map::new();
    message.insert("role".into(), source.require("role")?.string()?.into());
    message.insert("content".into(), source.read("content", content)?.unwrap_or_default().into());
    for name in ["name", "tool_call_id", "reasoning", "reasoning_content"] {
        if let Some(text) = source.read(name, Field::string)? {
            message.insert(name.into(), text.into());
        }
    }
    if let Some(calls) = source.get("tool_calls") {
        let calls = calls.list(limits::MESSAGES)?.iter().map(tool_call).collect::<Result<Vec<_>, _>>()?;
        // Templates test for the key, not for its length.
        if !calls.is_empty() {
            message.insert("tool_calls".into(), calls.into());
        }
    }
    Ok(message)
}

fn content(field: &Field) -> Result<String, ApiError> {
    if field.is_string() {
        return field.string();
    }
    if !field.text().starts_with('[') {
        return Err(field.wrong_type("a string or a list of parts"));
    }
    let texts = field.list(limits::MESSAGES)?.iter().map(part).collect::<Result<Vec<_>, _>>()?;
    Ok(texts.join("\n"))
}

fn part(field: &Field) -> Result<String, ApiError> {
    if field.is_string() {
        return field.string();
    }
    let part = field.object()?;
    match part.require("type")?.string()?.as_str() {
        "text" | "input_text" | "output_text" => part.require("text")?.string(),
        "refusal" => part.require("refusal")?.string(),
        kind => Err(unsupported::error(field, &format!("content of type `{}`", excerpt(kind)))),
    }
}

/// The wire carries a call's arguments as JSON in a string, but templates expect them parsed.
fn tool_call(field: &Field) -> Result<Value, ApiError> {
    let mut call = field.template_value()?;
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
    {
        *arguments = parsed;
    }
    Ok(call)
}
