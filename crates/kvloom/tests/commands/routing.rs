use std::io::Write;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, MODEL, Server, completion, failure, kvloom, tokens};

const COMPUTED: &str = "kvloom_prefill_tokens_computed_total";

/// The events of a stream, less their clock and the cache's share of their usage.
fn events(stream: &[u8]) -> Vec<Value> {
    fn forget(value: &mut Value) {
        if let Some(object) = value.as_object_mut() {
            object.retain(|name, _| {
                !["created", "cache", "input_tokens", "prompt_tokens_details"]
                    .iter()
                    .any(|start| name.starts_with(start))
            });
            object.values_mut().for_each(forget);
        }
    }
    let data = std::str::from_utf8(stream).unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
    let mut events: Vec<_> = data.map(|data| serde_json::from_str(data).unwrap_or_else(|_| data.into())).collect();
    events.iter_mut().for_each(forget);
    events
}

#[tokio::test]
async fn streams_outlive_their_worker_and_greedy_ones_do_not_change() {
    const LENGTH: usize = 48;
    let mut doomed = Server::start(&["engine", MODEL, "--threads", "1"]);
    let heir = Server::start(&["engine", MODEL, "--threads", "1"]);
    let router = Server::start(&["route", &doomed.url, "--admin-key", "key"]);
    // An engine's first grammar is slow, and the other streams could end while the shaped one waited for it.
    doomed.reply(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1, "guided_regex": "b+"})).await;
    let messages = json!([{"role": "user", "content": "Tell a long story about a loom."}]);
    let requests = [
        (CHAT, json!({"messages": messages, "logprobs": true}), 0),
        (COMPLETIONS, json!({"prompt": tokens(0, 20)}), 0),
        ("/v1/messages", json!({"messages": messages}), 0),
        ("/v1/responses", json!({"input": messages, "max_output_tokens": LENGTH}), 0),
        ("/inference/v1/generate", json!({"token_ids": tokens(0, 20), "sampling_params": completion(&[], LENGTH)}), 0),
        (CHAT, json!({"messages": messages, "guided_regex": "<[a-z0-9]{400}>"}), 1),
        (CHAT, json!({"messages": messages, "return_token_ids": true, "stream_options": {"include_usage": true}}), 1),
    ];
    let requests = requests.map(|(path, mut body, temperature)| {
        let common = json!({"stream": true, "temperature": temperature, "max_tokens": LENGTH, "ignore_eos": true});
        body.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        router.client.post(format!("{}{path}", router.url)).header("x-request-id", "same").json(&body)
    });
    let open = || join_all(requests.iter().map(async |request| request.try_clone().unwrap().send().await.unwrap()));

    let mut streams = join_all(open().await.into_iter().map(async |mut response| {
        let mut read = Vec::new();
        while events(&read).len() < 6 {
            read.extend(response.chunk().await.unwrap().unwrap());
        }
        (read, response)
    }))
    .await;
    // Stopped first, so that it cannot finish while the other is added.
    let stop = format!("kill -STOP {}", doomed.child.id());
    assert!(std::process::Command::new("sh").args(["-c", &stop]).status().unwrap().success());
    let add = router.client.post(format!("{}/kvloom/workers", router.url)).bearer_auth("key");
    assert_eq!(add.json(&json!({"url": heir.url})).send().await.unwrap().status(), 200);
    doomed.child.kill().unwrap();

    let rest = streams
        .drain(..)
        .map(async |(read, response)| events(&[read, response.bytes().await.unwrap().into()].concat()));
    let whole = open().await.into_iter().map(async |response| events(&response.bytes().await.unwrap()));
    let (mut interrupted, whole) = tokio::join!(join_all(rest), join_all(whole));
    assert_eq!(router.metric("kvloom_router_broken_streams_total").await, 7.0);
    let sampled = interrupted.pop().unwrap();
    let shaped = interrupted.pop().unwrap();
    let text: String = shaped.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect();
    assert!(text.strip_prefix('<').unwrap().bytes().all(|byte| byte.is_ascii_alphanumeric()), "{text}");
    assert_eq!(shaped[shaped.len() - 2]["choices"][0]["finish_reason"], "length");
    assert_eq!(interrupted, whole[..5]);
    let ids = sampled.iter().filter_map(|event| event["choices"][0]["token_ids"].as_array()).flatten();
    assert_eq!((ids.count(), &sampled[sampled.len() - 2]["usage"]["completion_tokens"]), (LENGTH, &json!(LENGTH)));
}

#[tokio::test]
async fn a_request_goes_to_the_worker_that_was_warmed_with_its_documents() {
    let server = Server::start(&["serve", MODEL, "--workers", "2"]);
    let document = |number| format!("Loom {number} stands in the north hall and weaves linen by day. ").repeat(4);
    let mut homes = Vec::new();
    for first in [0, 2] {
        let response = server.post("/kvloom/spans", &json!({"spans": [document(first), document(first + 1)]})).await;
        homes.push(response.headers()["x-kvloom-worker"].clone());
        assert_eq!(response.json::<Value>().await.unwrap()["spans"][1]["was_cached"], false);
    }
    assert_ne!(homes[0], homes[1]);
    let warmed = server.metric(COMPUTED).await;
    for (documents, home) in [([3, 2], 1), ([2, 3], 1), ([1, 0], 0)] {
        let mut parts =
            documents.map(|number| json!({"type": "text", "text": document(number), "span": true})).to_vec();
        parts.push(json!({"type": "text", "text": "Where?"}));
        let body =
            json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "kv_reuse": {"policy": "none"}});
        assert_eq!(server.post(CHAT, &body).await.headers()["x-kvloom-worker"], homes[home]);
    }
    assert!(server.metric(COMPUTED).await - warmed < warmed / 2.0);
}

fn config_file(text: &str) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

#[tokio::test]
async fn a_config_file_gives_the_flags_that_the_command_line_leaves_out() {
    let engine = Server::start(&["engine", MODEL]);
    let file = config_file(&format!(
        "\u{feff}# fleet\r\nworkers:\r\n  - {}\r\n\r\npolicy: lmetric\r\nmax_in_flight: 4\r\n",
        engine.url
    ));
    for (flags, policy) in [(&[][..], "lmetric"), (&["--policy", "weighted"], "weighted")] {
        let router = Server::start(&[&["route", "--config", file.path().to_str().unwrap()], flags].concat());
        let answer = router.reply("/kvloom/explain", &json!({"prompt": "a"})).await;
        assert_eq!([&answer["policy"], &answer["choice"]], [policy, &engine.url]);
    }
}

#[test]
fn a_fault_in_a_config_file_is_named() {
    for (text, cause) in
        [("polcy: cost", "`polcy` is not a setting"), ("retries: [1, 2]", "`retries`"), ("a: 1\n b: [", "line 2")]
    {
        let file = config_file(text);
        let path = file.path().to_str().unwrap();
        let message = failure(kvloom(&["route", "--config", path]).output().unwrap());
        assert!(message.contains(path) && message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn requests_leave_a_worker_that_stays_frozen() {
    let engines = [(); 2].map(|()| Server::start(&["engine", MODEL, "--threads=1"]));
    let router = Server::start(&["route", &engines[0].url, &engines[1].url, "--worker-timeout=2"]);
    let mut body = completion(&tokens(0, 600), 40);
    body["stream"] = true.into();
    let stream = router.post(COMPLETIONS, &body).await;
    let frozen = engines.iter().find(|engine| stream.headers()["x-kvloom-worker"] == engine.url).unwrap();
    frozen.signal("STOP");
    body["stream"] = false.into();
    let whole = router.reply(COMPLETIONS, &body).await;
    let events = stream.text().await.unwrap();
    let chunks = events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let text: String = chunks.map(|chunk| chunk["choices"][0]["text"].as_str().unwrap().to_owned()).collect();
    assert_eq!(text, whole["choices"][0]["text"]);
    assert_eq!(router.metric("kvloom_router_broken_streams_total").await, 1.0);
}
