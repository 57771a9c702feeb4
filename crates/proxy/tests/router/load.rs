use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use kvloom_proxy::GatewayConfig;
use serde_json::json;

use crate::support::*;

const BODY: &str = r#"{"prompt":[1,2,3,4,5],"stream":true}"#;

fn load(fleet: &Fleet) -> [u64; 2] {
    ["requests_in_flight", "queued_prefill_tokens"].map(|name| fleet.metric(name, 0))
}

#[tokio::test]
async fn hanging_up_before_the_reply_cancels_the_request() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        let request = format!("POST {COMPLETIONS}?stall HTTP/1.1\r\ncontent-length: {}\r\n\r\n{BODY}", BODY.len());
        let connection = fleet.router.open(&request).await;
        eventually("the worker has the request", || fleet.workers[0].stalled() == 1).await;
        assert_eq!(load(&fleet), [1, 5]);

        drop(connection);
        eventually("the worker has dropped it", || fleet.workers[0].stalled() == 0).await;
        assert_eq!(load(&fleet), [0, 0]);
    }
}

#[tokio::test]
async fn hanging_up_mid_stream_cancels_the_request() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 1, GatewayConfig::default()).await;
        let mut response = fleet.router.post("/v1/completions?stall-stream", BODY).await;
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), TOKEN);
        assert_eq!(load(&fleet), [1, 0]);

        drop(response);
        eventually("the worker has dropped it", || fleet.workers[0].stalled() == 0).await;
        assert_eq!(load(&fleet), [0, 0]);
    }
}

#[tokio::test]
async fn open_streams_count_across_health_checks() {
    let fleet = Fleet::with(Transport::Network, 2, quick_checks()).await;
    fleet.workers[1].health_status.store(503, Relaxed);
    eventually("the second worker is down", || fleet.metric("worker_up", 1) == 0).await;
    let _streams = join_all((0..10).map(|_| fleet.router.post("/v1/completions?stall-stream", BODY))).await;

    fleet.workers[1].health_status.store(200, Relaxed);
    eventually("the second worker is up", || fleet.metric("worker_up", 1) == 1).await;
    fleet.workers[0].health_checks.store(0, Relaxed);
    eventually("many checks have passed", || fleet.workers[0].health_checks.load(Relaxed) > 5).await;
    assert_eq!(load(&fleet)[0], 10);
    assert_eq!([fleet.worker_for(COMPLETIONS, BODY).await, fleet.worker_for(CHAT, "{}").await], [1, 1]);
}

#[tokio::test]
async fn a_prompt_counts_as_load_until_a_real_token_comes() {
    let role = r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#;
    for (path, opening, token) in [
        (CHAT, role, r#"{"choices":[{"delta":{"content":"a"}}]}"#),
        ("/v1/messages", r#"{"type":"content_block_start"}"#, r#"{"type":"content_block_delta"}"#),
        ("/v1/responses", r#"{"type":"response.output_item.added"}"#, r#"{"type":"response.output_text.delta"}"#),
    ] {
        let body = r#"{"messages":[{"role":"user","content":"hello there"}],"input":"hello there","stream":true}"#;
        for (event, is_prefilling) in [(opening, true), (token, false)] {
            let fleet = Fleet::new(1).await;
            fleet.workers[0].scripts.lock().unwrap().push_back(vec![format!("data: {event}\n\n"), STALL.into()]);
            let mut response = fleet.router.post(path, body).await;
            response.frame().await.unwrap().unwrap();
            assert_eq!(load(&fleet)[1] > 0, is_prefilling, "{event}");
        }
    }
}

#[tokio::test]
async fn usage_before_long_instructions_is_learned() {
    let fleet = Fleet::new(1).await;
    let usage = json!({"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 1});
    let response = json!({"usage": usage, "instructions": "Be brief. ".repeat(5000)});
    let event = format!("data: {}\n\n", json!({"type": "response.completed", "response": response}));
    fleet.workers[0].scripts.lock().unwrap().push_back(vec![event]);
    let body = json!({"input": "word ".repeat(1000), "stream": true}).to_string();
    body_of(fleet.router.post("/v1/responses", body).await).await;
    eventually("the miss is confirmed", || fleet.series("cache_misses_total{reason=\"new\"}") == 1).await;
}
