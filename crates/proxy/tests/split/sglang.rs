//! SGLang's decode workers cannot prefill.

use http::StatusCode;
use kvloom_api::ApiType::Chat;
use kvloom_disagg::Connector;
use kvloom_route::Role;
use serde_json::json;

use crate::rig::*;
use crate::worker::Worker;

#[tokio::test]
async fn the_router_answers_503_once_no_prefill_worker_is_left() {
    let (mut prefill, mut decode) = (Worker::start().await, Worker::start().await);
    let _closed;
    (_closed, prefill.address) = closed_port();
    let router = router(using(Connector::Sglang), &[(Role::Prefill, &prefill), (Role::Decode, &decode)]).await;
    // More than would open a circuit breaker.
    for _ in 0..5 {
        let (status, text) = post(router, Chat.path(), &[], chat(json!({}))).text().await;
        assert!(status == 503 && text.contains("No prefill worker"), "{status} {text}");
    }
    assert!(decode.is_uncalled());
    let _reply = post(router, "/tokenize", &[], "{}");
    assert_eq!(decode.next().await.head.uri, "/tokenize");
}

#[tokio::test]
async fn the_sidecar_answers_503_if_its_worker_lacks_a_prefill_leg() {
    let mut rig = Rig::new(Face::Sidecar, using(Connector::Sglang)).await;
    for (words, status) in [("Disaggregated request received without bootstrap room id.", 503), ("Too long.", 400)] {
        let reply = post(rig.proxy, Chat.path(), &[], chat(json!({})));
        rig.decode.next().await.respond((StatusCode::BAD_REQUEST, words));
        let (answered, text) = reply.text().await;
        assert_eq!((answered, text == words), (status, status == 400));
    }
}
