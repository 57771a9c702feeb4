use kvloom_api::AutoSpans;
use kvloom_fleet::FleetConfig;
use kvloom_proxy::GatewayConfig;
use serde_json::{Value, json};

use crate::support::*;

fn chat(parts: Value) -> Value {
    json!({"messages": [{"role": "user", "content": parts}]})
}

/// Each case is a request, and how many of its tokens are in spans that the warmed worker holds.
async fn check(auto_spans: Option<AutoSpans>, documents: Value, cases: &[(Value, u64)]) {
    let fleet = Fleet::with(
        Transport::InProcess,
        2,
        GatewayConfig { fleet: FleetConfig { auto_spans, ..FleetConfig::default() }, ..GatewayConfig::default() },
    )
    .await;
    fleet.worker_for(CHAT, "{}").await;
    assert_eq!(fleet.worker_for("/kvloom/spans", &json!({"spans": documents}).to_string()).await, 1);
    for (request, tokens) in cases {
        let answer = json_of(fleet.router.post("/kvloom/explain", request.to_string()).await).await;
        assert_eq!([0, 1].map(|worker| &answer["workers"][worker]["matched_span_tokens"]), [0, *tokens], "{request}");
        assert_eq!(answer["choice"], fleet.names[usize::from(*tokens > 0)], "{request}");
    }
}

fn with(mut request: Value, name: &str, value: Value) -> Value {
    request[name] = value;
    request
}

#[tokio::test]
async fn warmed_documents_are_found_by_their_marks() {
    let span = |text| json!({"type": "text", "text": text, "span": true});
    let both = chat(json!([{"type": "text", "text": "Read:"}, span("two\ntwo\n"), span("cold"), span("one!")]));
    let ids = json!([1, 2, 7, 8, 9, 3]);
    let offsets = json!({"span_starts": [2], "cross_span_starts": [5]});
    let cases = [
        (both.clone(), 3),
        (json!({"input": [{"role": "user", "content": [span("one!")]}]}), 1),
        (chat(json!([{"type": "text", "text": "one!"}])), 0),
        (with(both.clone(), "cache_salt", json!("other")), 0),
        (with(both, "kv_reuse", json!({"policy": "exact"})), 0),
        (with(offsets.clone(), "prompt", ids.clone()), 3),
        (json!({"token_ids": ids, "sampling_params": {"extra_args": offsets}}), 3),
        (json!({"prompt": ids, "span_starts": [4, 2, 99]}), 0),
        (json!({"prompt": ids, "span_starts": [4, 2]}), 0),
    ];
    check(None, json!(["one!", "two\ntwo\n", [7, 8, 9]]), &cases).await;
}

#[tokio::test]
async fn unmarked_documents_count_only_if_the_workers_look_for_them() {
    let document = json!({"type": "document", "title": "two", "source": {"type": "text", "data": "text"}});
    let requests = [
        (json!({"prompt": "Read:##cold##one!!!##Why?"}), 2),
        (chat(json!("##one!!!##")), 2),
        (chat(json!([document])), 2),
    ];
    let documents = json!(["one!!!##", "two\ntext"]);
    check(Some(AutoSpans::new("##")), documents.clone(), &requests).await;
    check(None, documents, &requests.map(|(request, _)| (request, 0))).await;
}
