//! A request as SGLang's `/tokenize` takes it: a prompt or a chat, and no stream.
//!
//! SGLang turns a Messages or a Responses request into a chat before it applies the template, and this does the same.
//! Where that chat would depend on the model, as with reasoning or a late system message, there is none: wrong tokens
//! would match nothing, which is worse than the approximate index.

use bytes::Bytes;
use kvloom_api::{ApiType, JsonObject};
use serde_json::{Value, json};

/// The fields of a Messages request that can change its prompt in a way that depends on the model.
const MESSAGES_SETTINGS: [&str; 2] = ["thinking", "output_config"];
/// The fields of a Responses request whose effect on the prompt only the worker knows.
const RESPONSES_SETTINGS: [&str; 3] = ["reasoning", "conversation", "prompt"];

/// The body that has SGLang's `/tokenize` give the tokens of a request's prompt, if one is known.
pub(super) fn for_sglang(api: ApiType, body: &Bytes) -> Option<Bytes> {
    let request = || serde_json::from_slice::<Value>(body).ok();
    let restated = match api {
        ApiType::Chat | ApiType::Completions => return unstreamed(body),
        ApiType::Generate => json!({"prompt": request()?["text"].as_str()?}),
        ApiType::Messages => messages_as_chat(&request()?)?,
        ApiType::Responses => responses_as_chat(&request()?)?,
    };
    Some(restated.to_string().into())
}

pub(super) fn unstreamed(body: &Bytes) -> Option<Bytes> {
    let mut body = JsonObject::parse(body.clone()).ok()?;
    body.remove("stream");
    body.remove("stream_options");
    Some(body.to_bytes())
}

fn messages_as_chat(request: &Value) -> Option<Value> {
    let mut messages = Vec::new();
    let system = match &request["system"] {
        Value::String(text) if text.trim().is_empty() => String::new(),
        system => texts(system)?.join("\n"),
    };
    if !system.is_empty() {
        messages.push(json!({"role": "system", "content": system}));
    }
    for turn in request["messages"].as_array()? {
        let role = turn["role"].as_str().filter(|&role| role != "system")?;
        match &turn["content"] {
            Value::Array(blocks) => add_blocks(&mut messages, role, blocks)?,
            text => messages.push(json!({"role": role, "content": text})),
        }
    }
    let function = |tool: &Value| {
        let is_plain = tool["type"].as_str().is_none_or(|kind| kind == "custom") && tool["defer_loading"].is_null();
        is_plain.then(|| function(tool, &tool["input_schema"]))
    };
    let choice = match request["tool_choice"]["type"].as_str() {
        Some("any") => json!("required"),
        Some("tool") => named_choice(&request["tool_choice"]),
        choice => json!(choice),
    };
    chat(request, &MESSAGES_SETTINGS, messages, function, choice)
}

/// Adds the chat messages for one turn of a Messages request. Each tool's result is a message of its own.
fn add_blocks(messages: &mut Vec<Value>, role: &str, blocks: &[Value]) -> Option<()> {
    let (mut parts, mut calls) = (Vec::new(), Vec::new());
    for block in blocks {
        match (role, block["type"].as_str()?) {
            (_, "text") => parts.push(block["text"].as_str()?),
            ("assistant", "tool_use") => calls.push(call(&block["id"], &block["name"], &block["input"].to_string())),
            ("user", "tool_result") => {
                if !parts.is_empty() {
                    messages.push(json!({"role": role, "content": content(&std::mem::take(&mut parts))}));
                }
                let result = content(&texts(&block["content"])?);
                messages.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}));
            }
            _ => return None,
        }
    }
    match (parts.is_empty(), calls.is_empty()) {
        (true, true) if role == "user" => {}
        (_, true) => messages.push(json!({"role": role, "content": content(&parts)})),
        (true, false) => messages.push(json!({"role": role, "tool_calls": calls})),
        (false, false) => messages.push(json!({"role": role, "content": content(&parts), "tool_calls": calls})),
    }
    Some(())
}

fn responses_as_chat(request: &Value) -> Option<Value> {
    let instructions = request["instructions"].as_str().filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    match &request["input"] {
        Value::Array(items) => items.iter().try_for_each(|item| add_item(&mut messages, item))?,
        text => messages.push(json!({"role": "user", "content": text.as_str()?})),
    }
    let function = |tool: &Value| {
        // SGLang prints a missing description here as null, in a place where `/tokenize` would not.
        let is_plain = tool["type"] == "function" && tool["description"].is_string() && tool["parameters"].is_object();
        is_plain.then(|| function(tool, &tool["parameters"]))
    };
    let choice = &request["tool_choice"];
    let choice = if choice.is_object() { named_choice(choice) } else { choice.clone() };
    let mut chat = chat(request, &RESPONSES_SETTINGS, messages, function, choice)?;
    chat["chat_template_kwargs"] = request["chat_template_kwargs"].clone();
    Some(without_nulls(chat))
}

/// Adds one item of a Responses request. A call joins the assistant's message before it, unless that is a final answer.
fn add_item(messages: &mut Vec<Value>, item: &Value) -> Option<()> {
    let is_first = messages.is_empty();
    let open_turn = messages.last_mut().filter(|last| last["role"] == "assistant");
    let message = match (item["type"].as_str().unwrap_or("message"), item["role"].as_str()) {
        ("function_call", _) => {
            let call = call(&item["call_id"], &item["name"], item["arguments"].as_str()?);
            if let Some(turn) = open_turn.filter(|turn| turn["phase"] != "final_answer") {
                turn.as_object_mut()?.entry("tool_calls").or_insert(json!([])).as_array_mut()?.push(call);
                return Some(());
            }
            json!({"role": "assistant", "tool_calls": [call]})
        }
        ("function_call_output", _) => {
            json!({"role": "tool", "tool_call_id": item["call_id"], "content": texts(&item["output"])?.concat()})
        }
        ("message", Some("system")) if is_first => json!({"role": "system", "content": item["content"].as_str()?}),
        ("message", Some("assistant")) if open_turn.is_some() => return None,
        ("message", Some(role @ ("user" | "assistant"))) => {
            let content = match &item["content"] {
                Value::String(text) => json!(text),
                list => parts(&texts(list)?),
            };
            without_nulls(json!({"role": role, "content": content, "phase": item["phase"]}))
        }
        _ => return None,
    };
    messages.push(message);
    Some(())
}

/// The whole chat. `None` if the request has any of `settings`, or a tool for which `function` gives none.
fn chat(
    request: &Value,
    settings: &[&str],
    messages: Vec<Value>,
    function: impl Fn(&Value) -> Option<Value>,
    choice: Value,
) -> Option<Value> {
    settings.iter().all(|&name| request[name].is_null()).then_some(())?;
    let tools: Vec<_> = request["tools"].as_array().into_iter().flatten().map(function).collect::<Option<_>>()?;
    let (tools, choice) = (!tools.is_empty()).then_some((tools, choice)).unzip();
    Some(without_nulls(json!({"model": request["model"], "messages": messages, "tools": tools, "tool_choice": choice})))
}

/// A chat's tool. Templates print its keys in this order, and SGLang adds `strict` if the client has not.
fn function(tool: &Value, parameters: &Value) -> Value {
    let strict = tool["strict"] == true;
    let function =
        json!({"name": tool["name"], "description": tool["description"], "parameters": parameters, "strict": strict});
    json!({"type": "function", "function": without_nulls(function)})
}

fn named_choice(choice: &Value) -> Value {
    json!({"type": "function", "function": {"name": choice["name"]}})
}

fn call(id: &Value, name: &Value, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// The texts of a string or a list of parts, less the empty ones of a list. `None` if a part is not text.
fn texts(content: &Value) -> Option<Vec<&str>> {
    match content {
        Value::Null => Some(Vec::new()),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str()).filter(|&text| text != Some("")).collect()
        }
        text => Some(vec![text.as_str()?]),
    }
}

/// A message's content, which is a list only if it has several texts.
fn content(texts: &[&str]) -> Value {
    if texts.len() > 1 { parts(texts) } else { json!(texts.concat()) }
}

fn parts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}

fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(members) = &mut object {
        members.retain(|_, value| !value.is_null());
    }
    object
}
