//! Requests in the shapes that the coding agents send. `tests/agents` runs the agents themselves.

use std::time::Duration;

use kvloom_worker::WorkerOptions;
use serde_json::{Value, json};

use crate::{CHAT, MESSAGES, MODEL, QUESTION, RESPONSES, SHARED, Server, text_of};

const PIXEL: &str = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=";

fn said(role: &str, text: &str) -> Value {
    json!({"type": "message", "id": "msg_0", "role": role, "content": [{"type": "input_text", "text": text}]})
}

#[tokio::test]
async fn codexs_requests_are_answered() {
    let function = |name| json!({"type": "function", "name": name, "strict": false, "parameters": {"type": "object"}});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let picture = json!([{"type": "input_image", "image_url": format!("data:image/gif;base64,{PIXEL}")}]);
    let fields = json!({
        "input": [
            said("developer", "You write code."), said("developer", "Ask first."),
            said("user", "The folder is /src."), said("user", QUESTION),
            {"type": "reasoning", "summary": [], "encrypted_content": null},
            {"type": "function_call", "call_id": "1", "namespace": "files", "name": "view", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": picture},
        ],
        "tools": [
            function("run"),
            {"type": "namespace", "name": "files", "description": "Files.", "tools": [function("view")]},
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto", "parallel_tool_calls": true, "store": false, "text": {"verbosity": "low"},
        "reasoning": {"effort": "medium", "summary": "auto"}, "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1", "client_metadata": {"thread_id": "thread-1"}, "max_output_tokens": 1,
    });
    assert_eq!(SHARED.events(RESPONSES, fields).await.last().unwrap()["type"], "response.completed");
}

#[tokio::test]
async fn claude_codes_requests_are_answered_from_the_cache_whatever_their_billing_line() {
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let found = json!([{"type": "tool_reference", "tool_name": "Jobs"}]);
    let fields = |billing: &str| {
        json!({
            "system": [text(&format!("x-anthropic-billing-header: cc_version={billing};")), text("You write code.")],
            "messages": [
                {"role": "user", "content": [text("A reminder."), text(QUESTION)]},
                {"role": "system", "content": [text("The folder is /src.")]},
                {"role": "assistant", "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "tool_use", "id": "1", "name": "Find", "input": {}},
                ]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
            ],
            "tools": [{"name": "Find", "input_schema": {}}, {"name": "Jobs", "input_schema": {}, "defer_loading": true}],
            "metadata": {"user_id": "{\"session_id\":\"1\"}"}, "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"}, "max_tokens": 32_000, "stop_sequences": [" ", "\n"],
        })
    };
    SHARED.events("/v1/messages?beta=true", fields("1")).await;
    let usage = SHARED.events("/v1/messages?beta=true", fields("2")).await[0]["message"]["usage"].take();
    assert!(
        usage["input_tokens"].as_u64() <= Some(16) && usage["cache_read_input_tokens"].as_u64() > Some(99),
        "{usage}"
    );
}

#[tokio::test]
async fn opencodes_requests_are_answered() {
    let turns = [("system", "You write titles."), ("user", "Name this:"), ("user", QUESTION)];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let fields =
        json!({"messages": messages, "max_tokens": 32_000, "stop": " ", "stream_options": {"include_usage": true}});
    assert!(SHARED.chunks(CHAT, fields).await.last().unwrap()["usage"]["completion_tokens"].as_u64() > Some(0));
}

#[tokio::test]
async fn only_a_tools_image_becomes_a_note_for_a_model_that_takes_none() {
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": PIXEL}});
    let result = |content| json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]}]});
    let note = json!("[An image is left out here, because this model cannot read it.]");
    let tokens = async |fields| SHARED.reply("/v1/messages/render", fields).await["token_ids"].take();
    assert_eq!(tokens(result(json!([image]))).await, tokens(result(note)).await);
    assert_eq!(SHARED.post(MESSAGES, json!({"messages": [{"role": "user", "content": [image]}]})).await.status(), 400);
}

#[tokio::test]
async fn a_stream_has_pings_until_its_first_token() {
    let options = WorkerOptions { ping_interval: Duration::from_millis(1), ..WorkerOptions::new(MODEL) };
    let server = Server::stepping(options, 4);
    for (path, ping, token) in [
        (CHAT, ": ping\n\n", "data: "),
        (MESSAGES, "event: ping\n", "event: message_start"),
        (RESPONSES, "event: response.in_progress\n", "event: response.output_item.added"),
    ] {
        let fields = json!({"stream": true, "cache_salt": path, "max_tokens": 1, "max_output_tokens": 1});
        let text = text_of(server.post(path, fields).await).await;
        assert!(text.split_once(token).unwrap().0.matches(ping).count() >= 2, "{text}");
    }
}
