//! Replays exchanges captured from vLLM, and compares the shapes of the answers.

use std::{env, fs};

use axum::http::Request;
use serde_json::{Value, json};

use crate::{SHARED, text_of};

/// Fields that describe vLLM's own machinery. They, and fields that vLLM leaves null, may be absent.
const VLLM_ONLY: [&str; 13] = [
    "system_fingerprint",
    "permission",
    "created_cache_tokens",
    "weight_versions",
    "input_tokens_per_turn",
    "cached_tokens_per_turn",
    "output_tokens_per_turn",
    "tool_output_tokens",
    "tool_output_tokens_per_turn",
    "bad_words",
    "output_kind",
    "skip_clone",
    "skip_reading_prefix_cache",
];

/// A JSON body as itself, and a stream as a list of `{"event", "data"}`.
fn parse(body: &str) -> Value {
    let value = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| json!(text));
    if !body.starts_with("data: ") && !body.starts_with("event: ") {
        return value(body);
    }
    let event = |event: &str| {
        let field = |prefix| event.lines().find_map(|line| line.strip_prefix(prefix));
        json!({"event": field("event: "), "data": field("data: ").map(value)})
    };
    body.trim_end().split("\n\n").map(event).collect()
}

fn differences(place: &str, theirs: &Value, ours: &Value) -> Vec<String> {
    let key = place.rsplit('/').next().unwrap();
    let is_name = ["event", "type", "object", "status", "finish_reason", "stop_reason"].contains(&key);
    match (theirs, ours) {
        // The contents of transfer parameters are each connector's own.
        _ if key == "kv_transfer_params" => vec![],
        (_, Value::Null) if VLLM_ONLY.contains(&key) => vec![],
        _ if is_name && theirs != ours => vec![format!("{place}: {theirs} there, {ours} here")],
        (Value::Object(members), Value::Object(_)) => {
            members.iter().flat_map(|(key, value)| differences(&format!("{place}/{key}"), value, &ours[key])).collect()
        }
        (Value::Array(theirs), Value::Array(ours)) if theirs.len() == ours.len() => {
            let pairs = theirs.iter().zip(ours).enumerate();
            pairs.flat_map(|(index, (theirs, ours))| differences(&format!("{place}/{index}"), theirs, ours)).collect()
        }
        (Value::Null, _) | (Value::Bool(_), Value::Bool(_)) => vec![],
        (Value::Number(_), Value::Number(_)) | (Value::String(_), Value::String(_)) => vec![],
        _ => vec![format!("{place}: {theirs} there, {ours} here")],
    }
}

/// A sample is a request, a line `### response`, and the response.
async fn replay(name: &str, sample: &str) -> Vec<String> {
    let (request, response) = sample.split_once("### response\n").unwrap();
    let [(request_head, request_body), (head, body)] =
        [request, response].map(|message| message.split_once("\n\n").unwrap_or((message, "")));
    let mut words = request_head.split(' ');
    let request = Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
    let response = SHARED.send(request.body(request_body.trim_end().to_owned().into()).unwrap()).await;
    let status = head.split(' ').nth(1).unwrap();
    let theirs = json!({"status": status, "body": parse(body)});
    let ours = json!({"status": response.status().as_str(), "body": parse(&text_of(response).await)});
    // Errors on messages have Anthropic's types, which vLLM's lack.
    let compared = if name.starts_with("error-messages") { "/status" } else { "" };
    differences(&format!("{name}{compared}"), theirs.pointer(compared).unwrap(), ours.pointer(compared).unwrap())
}

#[tokio::test]
#[ignore = "needs KVLOOM_VLLM_WIRE, a folder of exchanges captured from vLLM"]
async fn answers_have_the_shapes_of_vllms() {
    let folder = fs::read_dir(env::var("KVLOOM_VLLM_WIRE").unwrap()).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("http".as_ref()));
    let (mut replayed, mut found) = (0, Vec::new());
    for path in paths {
        found.extend(replay(path.file_stem().unwrap().to_str().unwrap(), &fs::read_to_string(&path).unwrap()).await);
        replayed += 1;
    }
    println!("replayed {replayed} samples");
    assert!(replayed > 0 && found.is_empty(), "{found:#?}");
}
