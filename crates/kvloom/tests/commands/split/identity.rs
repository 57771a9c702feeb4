//! A client cannot tell a split request from one that a single worker served.

use kvloom_api::ApiType;
use serde_json::{Value, json};

use super::{FACES, Proxy, STORY, request};
use crate::support::{COMPLETIONS, MODEL, Server, cached_tokens, completion, tokens};
use crate::transfer::{COMPUTED, engine, holds_nothing, with};

const BLOCK: f64 = 16.0;

/// A reply less its ids and times. Numbers are compared as the worker wrote them, to the last bit.
pub(crate) fn repeatable(reply: Value) -> Value {
    let varies = |key: &str| ["id", "request_id", "created", "created_at", "completed_at"].contains(&key);
    match reply {
        Value::Object(members) => {
            members.into_iter().filter(|(key, _)| !varies(key)).map(|(key, value)| (key, repeatable(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(repeatable).collect(),
        other => other,
    }
}

fn usages(stream: &str) -> Vec<Value> {
    let events = stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let places = ["/usage", "/response/usage", "/message/usage"];
    let usage = |event: Value| places.iter().find_map(|at| event.pointer(at).filter(|it| it.is_object()).cloned());
    events.filter_map(usage).collect()
}

pub(crate) fn with_logprobs(api: ApiType, text: &str, tokens: &[u32]) -> Value {
    let mut body = request(api, text, tokens, 3);
    match api {
        ApiType::Chat => body = with(with(body, "logprobs", json!(true)), "top_logprobs", json!(3)),
        ApiType::Completions => body["logprobs"] = json!(3),
        ApiType::Generate => body["sampling_params"]["logprobs"] = json!(3),
        ApiType::Responses | ApiType::Messages => {}
    }
    body
}

async fn check(connector: &str, flags: &[&str]) {
    let (prefill, decode, single) = (engine(flags), engine(flags), engine(&[]));
    let samples = json!({"prompt": STORY, "n": 4, "seed": 7, "temperature": 1.5, "max_tokens": 3, "logprobs": 1});
    for face in FACES {
        let proxy = Proxy::start(face, connector, prefill.port(), decode.port());
        let bodies = ApiType::ALL.map(|api| (api.path(), with_logprobs(api, STORY, &tokens(0, 50))));
        for (number, (path, body)) in bodies.into_iter().chain([(COMPLETIONS, samples.clone())]).enumerate() {
            let case = format!("{face:?} {number}");
            let body = with(body, "cache_salt", json!(case));
            let (prefilled, recomputed) = (prefill.metric(COMPUTED).await, decode.metric(COMPUTED).await);
            let cold = proxy.post(path, &body).send().await.unwrap().json().await.unwrap();
            assert_eq!(repeatable(cold), repeatable(single.reply(path, &body).await), "{case}");
            assert!(prefill.metric(COMPUTED).await - prefilled > 3.0 * BLOCK, "{case}");
            let choices = body["n"].as_f64().unwrap_or(1.0);
            assert!(decode.metric(COMPUTED).await - recomputed <= choices * BLOCK, "{case}");

            let body = with(with(body, "stream", json!(true)), "stream_options", json!({"include_usage": true}));
            let warm = usages(&proxy.post(path, &body).send().await.unwrap().text().await.unwrap());
            assert!(!warm.is_empty(), "{case}");
            assert_eq!(warm, usages(&single.post(path, &body).await.text().await.unwrap()), "{case}");
        }
    }
    holds_nothing(&prefill).await;
    holds_nothing(&decode).await;
    assert_eq!(prefill.metric("kvloom_kv_leases_expired_total").await, 0.0);
}

#[tokio::test]
async fn by_nixl() {
    check("nixlv2", &[]).await;
}

#[tokio::test]
async fn by_shared_storage() {
    let folder = tempfile::tempdir().unwrap();
    check("shared-storage", &["--kv-cache-dir", folder.path().to_str().unwrap()]).await;
}

#[tokio::test]
async fn serve_splits_only_while_decode_lacks_enough_of_the_prompt() {
    let server = Server::start(&["serve", MODEL, "--prefill", "1", "--decode", "1", "--min-split-tokens", "64"]);
    let prompt = tokens(0, 180);
    for (length, is_split, cached) in [(40, false, 0), (130, true, 0), (150, false, 128)] {
        let response = server.post(COMPLETIONS, &completion(&prompt[..length], 2)).await;
        assert_eq!(response.headers().contains_key("x-kvloom-prefill"), is_split, "{length}");
        assert_eq!(cached_tokens(&response.json().await.unwrap()), cached);
    }
    holds_nothing(&server).await;
}
