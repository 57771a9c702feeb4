//! The tokens of requests to SGLang. The `tests/peers` suite holds the same rules against a real server.

use std::sync::{Arc, Mutex};

use axum::Json;
use axum::routing::post;
use http::HeaderMap;
use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_fleet::events::Tokenizer;
use kvloom_net::Upstream;
use kvloom_route::{Scope, TokenPrompt};
use serde_json::{Value, json};

/// The prompt that a request gets from a worker of `owner`, and what that worker's `/tokenize` was asked.
async fn tokenize(owner: &str, api: ApiType, request: Value) -> (Option<Arc<TokenPrompt>>, Option<Value>) {
    let asked = Arc::<Mutex<Option<Value>>>::default();
    let log = asked.clone();
    let answer = async move |Json(body)| {
        *log.lock().unwrap() = Some(body);
        Json(json!({"tokens": [1, 2]}))
    };
    let worker = Upstream::in_process(0, axum::Router::new().route("/tokenize", post(answer)));
    let models = [json!({"id": "m", "owned_by": owner}), json!({"id": "sql", "parent": "m"})];
    let prompt =
        Tokenizer::default().tokens(&worker, &models, api, &HeaderMap::new(), &request.to_string().into()).await;
    (prompt, asked.lock().unwrap().take())
}

async fn restated(api: ApiType, request: Value) -> Option<Value> {
    let (prompt, asked) = tokenize("sglang", api, request).await;
    assert_eq!(prompt.is_some(), asked.is_some());
    asked
}

#[tokio::test]
async fn a_stream_is_tokenized_as_no_stream() {
    let request = json!({"messages": [], "stream": true, "stream_options": {"include_usage": true}});
    for owner in ["sglang", "unknown"] {
        assert_eq!(tokenize(owner, Chat, request.clone()).await.1, Some(json!({"messages": []})));
    }
    assert_eq!(restated(Generate, json!({"text": "a", "stream": true})).await, Some(json!({"prompt": "a"})));
}

#[tokio::test]
async fn messages_and_responses_are_tokenized_as_the_chat_that_sglang_makes_of_them() {
    let (schema, text) = (json!({"type": "object"}), |text| json!({"type": "text", "text": text}));
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": r#"{"x":1}"#}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "a\nb"},
            {"role": "user", "content": "c"},
            {"role": "assistant", "content": "d", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "e"},
            {"role": "user", "content": [text("f"), text("g")]},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "h", "parameters": schema, "strict": false}}],
        "tool_choice": "required",
    });
    let messages = json!({
        "system": [text("a"), text("b")],
        "messages": [
            {"role": "user", "content": [text("c")]},
            {"role": "assistant", "content": [text("d"), {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "e"}, text("f"), text("g")]},
        ],
        "tools": [{"name": "f", "description": "h", "input_schema": schema}],
        "tool_choice": {"type": "any"},
        "stream": true,
    });
    let responses = json!({
        "instructions": "a\nb",
        "input": [
            {"role": "user", "content": "c"},
            {"role": "assistant", "content": "d"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": r#"{"x":1}"#},
            {"type": "function_call_output", "call_id": "1", "output": "e"},
            {"role": "user", "content": [{"type": "input_text", "text": "f"}, {"type": "input_text", "text": "g"}]},
        ],
        "tools": [{"type": "function", "name": "f", "description": "h", "parameters": schema}],
        "tool_choice": "required",
    });
    assert_eq!(restated(Messages, messages).await.as_ref(), Some(&chat));
    assert_eq!(restated(Responses, responses).await, Some(chat));
}

#[tokio::test]
async fn a_prompt_whose_tokens_would_be_a_guess_gets_none() {
    let turn = json!({"role": "user", "content": "a"});
    for (api, request) in [
        (Messages, json!({"messages": [turn], "thinking": {"type": "adaptive"}})),
        (Messages, json!({"messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]}]})),
        (Messages, json!({"messages": [turn, {"role": "system", "content": "b"}]})),
        (Messages, json!({"messages": 7})),
        (Responses, json!({"input": [{"role": "developer", "content": "b"}, turn]})),
        (Responses, json!({"input": "a", "tools": [{"type": "web_search"}]})),
        (Generate, json!({"text": ["a", "b"]})),
        (Chat, json!({"messages": [turn], "extra_key": "tenant"})),
    ] {
        assert_eq!(restated(api, request.clone()).await, None, "{request}");
    }
    assert_eq!(tokenize("vllm", Messages, json!({"messages": [turn]})).await.1, None);
}

#[tokio::test]
async fn each_engine_names_an_adapter_in_its_own_way() {
    for (owner, api, request, adapter) in [
        ("vllm", Completions, json!({"prompt": "a", "model": "sql"}), Some("sql")),
        ("vllm", Completions, json!({"prompt": "a", "model": "m", "lora_path": "sql"}), None),
        ("sglang", Completions, json!({"prompt": "a", "model": "sql"}), None),
        ("sglang", Completions, json!({"prompt": "a", "model": "m:sql"}), Some("sql")),
        ("sglang", Generate, json!({"input_ids": [1, 2], "lora_path": "sql"}), Some("sql")),
    ] {
        let prompt = tokenize(owner, api, request.clone()).await.0.unwrap();
        assert_eq!(prompt.scope(), Scope::new(adapter, None), "{owner}: {request}");
    }
}
