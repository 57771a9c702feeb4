//! Every wait on a worker ends, on every proxy.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kvloom_api::ApiType::Chat;
use kvloom_disagg::Config;
use kvloom_fleet::FleetConfig;
use kvloom_net::ReplyTimeouts;
use kvloom_proxy::{GatewayConfig, SidecarConfig};
use serde_json::json;

use crate::rig::*;
use crate::worker::{Leg, Worker};

const BRIEF: Duration = Duration::from_millis(200);

/// A router and a sidecar.
async fn proxies(worker: &Worker, reply_timeouts: ReplyTimeouts) -> [SocketAddr; 2] {
    [
        plain_router(
            GatewayConfig { fleet: FleetConfig { reply_timeouts, ..FleetConfig::default() }, ..Default::default() },
            worker,
        )
        .await,
        sidecar(SidecarConfig { reply_timeouts, ..sidecar_config(Config::default(), worker.address) }).await[0],
    ]
}

/// Sends the start of a JSON reply, and no more.
fn stall(leg: Leg) {
    leg.respond(Body::from_stream(stream::iter([Ok::<_, axum::Error>(Bytes::from("{"))]).chain(stream::pending())));
}

#[tokio::test]
async fn a_worker_that_never_answers_is_given_up() {
    let worker = Worker::start().await;
    let proxies = proxies(&worker, ReplyTimeouts { first_byte: BRIEF, ..Default::default() }).await;
    let prefiller = worker.address.to_string();
    for (proxy, headers) in [(proxies[0], &[][..]), (proxies[1], &[]), (proxies[1], &[(PREFILLER, &*prefiller)])] {
        let (status, text) = post(proxy, Chat.path(), headers, "{}").text().await;
        assert!(status == 502 && text.contains("timed out after sending nothing for 200ms"), "{status} {text}");
    }
}

#[tokio::test]
async fn a_stalled_stream_ends_but_a_long_wait_for_its_first_byte_does_not() {
    let mut worker = Worker::start().await;
    for proxy in proxies(&worker, ReplyTimeouts { stall: BRIEF, ..Default::default() }).await {
        let reply = post(proxy, Chat.path(), &[], chat(json!({"stream": true})));
        let feed = worker.next().await.stream();
        tokio::time::sleep(2 * BRIEF).await;
        let feed = feed.event(json!({"choices": [{"delta": {"content": "a"}}]}));
        let reply = reply.head().await;
        assert_eq!(reply.status(), 200);
        // The router ends it with an error event, and the sidecar by cutting it off.
        assert!(rest(reply).await.map_or(true, |text| text.contains("timed out")));
        feed.cancelled().await;
    }
}

#[tokio::test]
async fn the_coordinators_write_timeout_covers_the_body_of_a_reply() {
    let mut worker = Worker::start().await;
    let proxy = coordinator(&worker, json!({"write_timeout": "1s"}), json!({"timeout": 0}), &["decode"]).await;
    let reply = post(proxy, Chat.path(), &[], "{}");
    stall(worker.next().await);
    assert_eq!(reply.text().await.0, 502);
}

#[tokio::test]
async fn the_coordinator_ends_a_stream_whose_prefill_or_decode_stalls() {
    let (mut worker, body) = (Worker::start().await, chat(json!({"stream": true})));
    let proxy = coordinator(&worker, json!({}), json!({"timeout": "1s"}), &["prefill", "decode"]).await;
    let reply = post(proxy, Chat.path(), &[], &body);
    stall(worker.next().await);
    assert_eq!(reply.text().await.0, 502);

    let proxy = coordinator(&worker, json!({}), json!({"stall_timeout": "1s"}), &["decode"]).await;
    let reply = post(proxy, Chat.path(), &[], &body);
    let feed = worker.next().await.stream().event(json!({}));
    assert!(rest(reply.head().await).await.is_err());
    feed.cancelled().await;
}
