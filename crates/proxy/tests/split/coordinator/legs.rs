//! The headers that tie a request's legs together, and the metrics of those legs.

use axum::Json;
use kvloom_api::ApiType::Chat;
use kvloom_proxy::coordinator::config::Config;
use serde_json::json;

use super::Rig;
use crate::metrics::expect;
use crate::rig::{chat, offer, post};

const REVISION: &str = "x-llm-d-disagg-revision";
const DECISION: &str = "x-llm-d-revision-decision-id";

#[tokio::test]
async fn the_revision_goes_from_the_prefill_reply_to_the_decode_leg_and_never_from_a_client() {
    let mut rig = Rig::new(json!({"kv_connector": "kv-nixl"}), json!(["prefill", "decode"])).await;
    let mut decisions = Vec::new();
    for _ in 0..2 {
        let own = [(REVISION, "own"), (DECISION, "own"), ("x-llm-d-epp-profile", "encode")];
        let reply = post(rig.proxy, Chat.path(), &own, chat(json!({})));
        let prefill = rig.leg("prefill", Chat).await;
        assert!(prefill.header(REVISION).is_empty());
        decisions.push(prefill.header(DECISION));
        prefill.respond(([(REVISION, "b"), ("x-unlisted", "c")], Json(offer())));
        let decode = rig.leg("decode", Chat).await;
        assert_eq!([REVISION, "x-unlisted"].map(|name| decode.header(name)), [vec!["b"], vec![]]);
        assert_eq!(Some(&decode.header(DECISION)), decisions.last());
        decode.answer(json!({}));
        reply.json().await;
    }
    assert!(decisions[0] != decisions[1] && decisions[0] != ["own"]);
}

#[test]
fn a_header_that_describes_one_message_is_not_forwarded() {
    for name in ["Content-Length", "transfer-encoding", "host", "EPP-Profile"] {
        let pipeline = json!({"forward_response_headers": [name], "steps": [{"type": "decode"}]});
        let file = json!({"gateway": {"address": "http://gateway"}, "pipeline": pipeline}).to_string();
        assert!(Config::parse(&file, |_| None).unwrap_err().to_string().contains("describes one message"), "{name}");
    }
}

#[tokio::test]
async fn a_leg_that_the_gateway_sends_back_is_refused() {
    let mut rig = Rig::new(json!({}), json!(["decode"])).await;
    let _reply = post(rig.proxy, Chat.path(), &[("via", "1.1 edge")], chat(json!({})));
    let leg = rig.leg("decode", Chat).await;
    let via = leg.header("via").join(", ");
    let (status, text) = post(rig.proxy, Chat.path(), &[("via", &via)], leg.json()).text().await;
    assert_eq!((status, text.starts_with("the gateway routed a leg back")), (508, true));
    assert!(rig.gateway.is_uncalled());
}

#[tokio::test]
async fn requests_steps_and_calls_are_counted_as_llm_d_counts_them() {
    let mut rig =
        Rig::new(json!({"kv_connector": "kv-nixl"}), json!(["conditional-decode", "prefill", "decode"])).await;
    let body = chat(json!({"model": "m", "stream": true}));
    assert_eq!(rig.send(Chat, "not json").text().await.0, 400);
    for status in [Some(404), Some(500), None] {
        let reply = rig.send(Chat, &body);
        rig.leg("decode", Chat).await.refuse(412);
        let prefill = rig.leg("prefill", Chat).await;
        match status {
            Some(status) => prefill.refuse(status),
            None => drop(prefill),
        }
        reply.text().await;
    }
    let reply = rig.send(Chat, &body);
    rig.leg("decode", Chat).await.refuse(412);
    rig.leg("prefill", Chat).await.answer(offer());
    let feed = rig.leg("decode", Chat).await.stream().event(json!({}));
    let _streaming = reply.head().await;
    let (request, step) = (r#"request_running{model_name="m"}"#, r#"step_running{step="decode"}"#);
    expect(rig.metrics, "llm_d_coordinator_", &[(request, 1), (step, 1)]).await;
    drop(feed);
    let expected = [
        (request, 0),
        (step, 0),
        (r#"request_total{model_name="m"}"#, 4),
        (r#"request_duration_seconds_count{model_name="m"}"#, 4),
        (r#"request_error_total{model_name="unknown",error_code="bad_request"}"#, 1),
        (r#"request_error_total{model_name="m",error_code="upstream_4xx"}"#, 1),
        (r#"step_errors_total{step="prefill",error_code="upstream_5xx"}"#, 1),
        (r#"step_errors_total{step="prefill",error_code="upstream_transport"}"#, 1),
        (r#"conditional_decode_probes_total{result="deferred"}"#, 4),
        (r#"upstream_request_total{upstream="conditional-decode"}"#, 4),
        (r#"upstream_request_duration_seconds_count{upstream="decode"}"#, 1),
        (r#"execution_path_total{model_name="m",path="prefill-decode"}"#, 1),
    ];
    expect(rig.metrics, "llm_d_coordinator_", &expected).await;
}
