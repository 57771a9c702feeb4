//! What the live page is told of each request.

use http_body_util::BodyExt;
use kvloom_fleet::FleetConfig;
use kvloom_proxy::GatewayConfig;
use kvloom_route::{Policy, PolicyConfig, QueueSize};
use serde_json::{Value, json};

use crate::support::*;

const STREAM: &str = r#"{"prompt":[1,2,3],"stream":true}"#;

async fn with_policy(size: usize, policy: PolicyConfig) -> Fleet {
    let fleet = FleetConfig { scheduler: policy.into(), ..FleetConfig::default() };
    Fleet::with(Transport::Network, size, GatewayConfig { fleet, ..GatewayConfig::default() }).await
}

/// The figures, once so many requests have ended.
async fn figures(fleet: &Fleet, ended: usize) -> Value {
    let wait = async {
        loop {
            let figures = json_of(fleet.router.get("/kvloom/live").await).await;
            if figures["recent"].as_array().unwrap().len() >= ended {
                return figures;
            }
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap()
}

fn outcomes(figures: &Value) -> Value {
    figures["recent"].as_array().unwrap().iter().rev().map(|one| json!([one["outcome"], one["status"]])).collect()
}

#[tokio::test]
async fn a_client_that_hangs_up_was_served_only_if_it_had_the_last_event() {
    let token = String::from_utf8(TOKEN.into()).unwrap();
    for (last, outcome, served) in [(token.as_str(), "abandoned", 0), ("data: [DONE]\n\n", "served", 1)] {
        let fleet = Fleet::new(1).await;
        fleet.workers[0].scripts.lock().unwrap().push_back(vec![format!("{token}{last}"), STALL.into()]);
        fleet.router.post(COMPLETIONS, STREAM).await.frame().await.unwrap().unwrap();

        let figures = figures(&fleet, 1).await;
        assert_eq!((outcomes(&figures), &figures["total"]["requests"]), (json!([[outcome, 200]]), &json!(served)));
    }
}

#[tokio::test]
async fn each_error_is_listed_once_under_whoever_caused_it() {
    let fleet = Fleet::new(1).await;
    for (query, body) in [("refuse", "{}"), ("crash", "{}"), ("", "not JSON")] {
        body_of(fleet.router.post(&format!("{COMPLETIONS}?{query}"), body).await).await;
    }
    assert_eq!(outcomes(&figures(&fleet, 3).await), json!([["rejected", 400], ["failed", null], ["refused", 400]]));
}

#[tokio::test]
async fn a_request_that_the_queue_sheds_is_refused() {
    let queue_limit = QueueSize { requests: 0, bytes: 0 };
    let fleet = with_policy(1, PolicyConfig { max_in_flight: Some(1), queue_limit, ..PolicyConfig::default() }).await;
    let _running = fleet.router.post("/v1/completions?stall-stream", STREAM).await;
    assert_eq!(fleet.router.post(COMPLETIONS, STREAM).await.status(), 429);

    let figures = figures(&fleet, 1).await;
    assert_eq!((outcomes(&figures), &figures["total"]["refused_requests"]), (json!([["refused", 429]]), &json!(1)));
}

#[tokio::test]
async fn tokenizing_takes_turns_of_its_own() {
    for policy in [Policy::RoundRobin, Policy::LeastLoad] {
        let fleet = with_policy(2, PolicyConfig { policy, ..PolicyConfig::default() }).await;
        let mut workers = Vec::new();
        for path in [COMPLETIONS, "/tokenize"].repeat(3) {
            workers.push(fleet.worker_for(path, r#"{"prompt":"A loom"}"#).await);
        }
        assert_eq!(workers, [0, 0, 1, 1, 0, 0], "{policy}");
    }
}
