use std::io;

use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use futures_util::stream;
use kvloom_worker::{Metrics, WorkerOptions};
use serde_json::{Value, json};

use crate::{CHAT, COMPLETIONS, CONTEXT, GENERATE, MODEL, SHARED, Server, json_of};

async fn check(response: Response, status: u16, kind: &str, param: Option<&str>, words: &str) {
    assert_eq!(response.status(), status);
    let error = json_of(response).await["error"].take();
    assert_eq!(json!([error["code"], error["type"], error["param"]]), json!([status, kind, param]), "{error}");
    assert!(error["message"].as_str().unwrap().contains(words), "{error}");
}

async fn check_value(path: &str, fields: Value, param: &str, words: &str) {
    check(SHARED.post(path, fields).await, 400, "BadRequestError", Some(param), words).await;
}

#[tokio::test]
async fn bad_json_and_bad_parameters_get_400() {
    let response = SHARED.send(Request::post(CHAT).body(r#"{"model": "#.into()).unwrap()).await;
    check(response, 400, "Bad Request", Some("body.10"), "JSON").await;
    check_value(COMPLETIONS, json!({"temperature": -1}), "temperature", "-1").await;
}

#[tokio::test]
async fn an_unknown_model_gets_404_and_the_served_names() {
    for path in [CHAT, GENERATE, "/v1/responses", "/v1/completions/render", "/tokenize", "/detokenize"] {
        let response = SHARED.post(path, json!({"model": "nope", "tokens": []})).await;
        check(response, 404, "NotFoundError", Some("model"), MODEL).await;
    }
}

#[tokio::test]
async fn what_cannot_fit_the_context_gets_400_even_when_streamed() {
    let words = "maximum context length is 512";
    let messages = json!([{"role": "user", "content": "a ".repeat(2000)}]);
    check_value(CHAT, json!({"messages": messages, "stream": true}), "input_tokens", words).await;
    check_value(COMPLETIONS, json!({"prompt": [vec![5], vec![5; CONTEXT]]}), "input_tokens", words).await;
    check_value(COMPLETIONS, json!({"prompt": "a ".repeat(1 << 20)}), "input_text", words).await;
    check_value(CHAT, json!({"max_tokens": null, "min_tokens": CONTEXT}), "min_tokens", words).await;
}

#[tokio::test]
async fn a_token_outside_the_vocabulary_is_named_with_its_field() {
    check_value(COMPLETIONS, json!({"prompt": [5, 49152]}), "prompt", "49152").await;
    check_value(GENERATE, json!({"token_ids": [5, 49152]}), "token_ids", "49152").await;
    check_value("/detokenize", json!({"tokens": [5, 49152]}), "tokens", "49152").await;
    check_value(CHAT, json!({"logit_bias": {"49152": 1}}), "logit_bias", "49152").await;
    check_value(CHAT, json!({"stop_token_ids": [49152]}), "stop_token_ids", "49152").await;
}

#[tokio::test]
async fn a_reply_too_large_to_hold_is_refused() {
    let fields = json!({"prompt": vec![vec![5; 500]; 8], "n": 128, "prompt_logprobs": 20});
    check_value(COMPLETIONS, fields, "prompt_logprobs", "limit").await;
}

#[tokio::test]
async fn only_a_body_above_the_limit_gets_413() {
    let server =
        Server::with(WorkerOptions { max_body_bytes: 100, ..WorkerOptions::new(MODEL) }, &Metrics::default(), 0);
    let padded = |length| format!("{:length$}", r#"{"prompt": "a", "max_tokens": 1}"#);
    let send = |body: Body| server.send(Request::post(COMPLETIONS).body(body).unwrap());
    assert_eq!(send(padded(100).into()).await.status(), 200);
    let undeclared = Body::from_stream(stream::iter([Ok::<_, io::Error>(padded(100)), Ok(" ".into())]));
    for body in [padded(101).into(), undeclared] {
        check(send(body).await, 413, "Payload Too Large", None, "100 bytes").await;
    }
}

#[tokio::test]
async fn unknown_routes_and_methods_get_json() {
    check(SHARED.get("/v1/nothing").await, 404, "Not Found", None, "/v1/nothing").await;
    check(SHARED.get(CHAT).await, 405, "Method Not Allowed", None, "GET").await;
}
