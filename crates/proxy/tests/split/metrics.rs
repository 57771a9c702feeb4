//! The sidecar's metrics, and both names of the headers that steer it.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use http::Request;
use kvloom_api::ApiType::{Chat, Responses};
use kvloom_disagg::Connector;
use kvloom_proxy::Sidecar;
use serde_json::json;

use crate::rig::{Face, PREFILLER, Reply, Rig, SOURCE, body, chat, offer, post, sidecar_config, using};
use crate::worker::{Worker, free_port, host};

/// Waits until the page at `address` has each series, after `prefix`, with its value. A reply's end may reach a client
/// before it reaches the metrics.
pub(crate) async fn expect(address: SocketAddr, prefix: &str, series: &[(&str, u64)]) {
    for tries_left in (0..3000).rev() {
        let (_, page) =
            Reply::to(Request::get(format!("http://{address}/metrics")).body(Body::empty()).unwrap()).text().await;
        let missing = series.iter().find(|(name, value)| !page.contains(&format!("\n{prefix}{name} {value}\n")));
        let Some(missing) = missing else { return };
        assert!(tries_left > 0, "no {missing:?} in {page}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn a_sidecar_counts_requests_and_times_the_stages_of_split_ones() {
    let (mut prefill, mut decode) = (Worker::start().await, Worker::start().await);
    let mut apps = Sidecar::start(sidecar_config(using(Connector::NixlV2), decode.address)).await.unwrap();
    let (proxy, page) =
        (host(free_port().await, None, apps.ranks.remove(0)), host(free_port().await, None, apps.metrics));
    let prefiller = prefill.address.to_string();
    let split = || post(proxy, Chat.path(), &[(PREFILLER, &prefiller)], chat(json!({"stream": true})));

    let reply = post(proxy, Responses.path(), &[], body(Responses, json!({})));
    decode.next().await.refuse(500);
    reply.text().await;
    let reply = split();
    prefill.next().await.refuse(500);
    reply.text().await;
    let reply = split();
    prefill.next().await.answer(offer());
    let feed = decode.next().await.stream().event(json!({}));
    let _streaming = reply.head().await;
    let expected = [
        (r#"requests_total{api_type="chat_completions"}"#, 2),
        (r#"requests_total{api_type="responses"}"#, 1),
        (r#"disagg_requests_total{disagg_type="prefill-decode"}"#, 2),
        (r#"request_errors_total{stage="prefill"}"#, 1),
        (r#"request_errors_total{stage="decode"}"#, 0),
        ("prefill_duration_seconds_count", 2),
        ("decode_duration_seconds_count", 0),
    ];
    expect(page, "llm_d_disagg_sidecar_", &expected).await;
    drop(feed);
    expect(page, "llm_d_disagg_sidecar_", &[("decode_duration_seconds_count", 1)]).await;
}

#[tokio::test]
async fn the_current_name_of_a_routing_header_wins_and_neither_goes_further() {
    let mut rig = Rig::new(Face::Sidecar, using(Connector::NixlV2)).await;
    let prefiller = rig.prefill.address.to_string();
    let headers = [
        ("x-llm-d-prefiller-host-port", prefiller.as_str()),
        (PREFILLER, "not an address"),
        ("x-llm-d-encoder-hosts-ports", "127.0.0.1:1"),
        ("x-llm-d-kv-cache-source-host-port", "malformed"),
        (SOURCE, "malformed"),
    ];
    let _reply = post(rig.proxy, Chat.path(), &headers, chat(json!({})));
    let decode = rig.prefilled(offer()).await;
    assert!(headers.iter().all(|(name, _)| decode.header(name).is_empty()));
}

#[tokio::test]
async fn a_router_drops_both_names_of_a_clients_source() {
    let mut rig = Rig::new(Face::Router, using(Connector::NixlV2)).await;
    let headers = [("x-llm-d-kv-cache-source-host-port", "127.0.0.1:1"), (SOURCE, "127.0.0.1:1")];
    let _reply = rig.send_with(Chat.path(), &headers, chat(json!({})));
    let decode = rig.prefilled(offer()).await;
    assert!(headers.iter().all(|(name, _)| decode.header(name).is_empty()));
}
