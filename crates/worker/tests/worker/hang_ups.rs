use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::{COMPLETIONS, Server, merge, until};

const LENGTH: u64 = 500;

fn long(fields: Value) -> Value {
    merge(json!({"max_tokens": LENGTH, "ignore_eos": true, "n": 2}), fields)
}

async fn assert_stopped_early(server: &Server, reason: &str) {
    until(|| {
        let stats = server.engine.stats();
        stats.running + stats.waiting + stats.active_blocks == 0
    })
    .await;
    assert!(server.engine.stats().generated_tokens < LENGTH);
    assert_eq!(
        server.metric(&format!(r#"vllm:request_success_total{{engine="0",finished_reason="{reason}""#)).await,
        2.0
    );
}

#[tokio::test]
async fn dropping_a_stream_stops_every_choice() {
    let server = Server::new();
    let mut body = server.post(COMPLETIONS, long(json!({"stream": true}))).await.into_body().into_data_stream();
    body.next().await.unwrap().unwrap();
    drop(body);
    assert_stopped_early(&server, "abort").await;
}

#[tokio::test]
async fn dropping_a_waiting_request_stops_every_choice() {
    let server = Server::new();
    tokio::select! {
        _ = server.post(COMPLETIONS, long(json!({}))) => panic!("the request ran to its end"),
        () = until(|| server.engine.stats().generated_tokens > 0) => {}
    }
    assert_stopped_early(&server, "abort").await;
}

#[tokio::test]
async fn a_stop_string_stops_the_engine_too() {
    let server = Server::new();
    server.reply(COMPLETIONS, long(json!({"stop": "."}))).await;
    assert_stopped_early(&server, "stop").await;
}
