use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::response::Response;
use kvloom_fleet::FleetConfig;
use kvloom_proxy::GatewayConfig;
use serde_json::Value;

use crate::support::*;

const BODY: &str = r#"{"prompt":[1,2,3,4,5]}"#;

async fn check_error(response: Response, status: u16, cause: &str) {
    assert_eq!(response.status(), status);
    let body: Value = serde_json::from_slice(&body_of(response).await).unwrap();
    assert_eq!(body["error"]["code"], status);
    assert!(body["error"]["message"].as_str().unwrap().contains(cause), "{body}");
}

#[tokio::test]
async fn a_refused_connection_is_retried_until_no_worker_is_left() {
    let config = GatewayConfig {
        fleet: FleetConfig { health_interval: Duration::from_secs(3600), ..FleetConfig::default() },
        ..GatewayConfig::default()
    };
    let mut fleet = Fleet::with(Transport::Network, 2, config).await;
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 0);

    fleet.servers.remove(0).stop().await.unwrap();
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 1);
    let names = ["worker_up", "failures_total", "indexed_tokens", "requests_in_flight"];
    assert_eq!(names.map(|name| fleet.metric(name, 0)), [0, 1, 0, 0]);
    assert_eq!(fleet.router.get("/health").await.status(), 200);

    fleet.servers.remove(0).stop().await.unwrap();
    check_error(fleet.router.post(COMPLETIONS, BODY).await, 503, "No worker").await;
    check_error(fleet.router.get("/health").await, 503, "No worker").await;
}

#[tokio::test]
async fn a_request_that_fails_before_its_first_byte_tries_so_many_other_workers() {
    for (retries, received) in [(0, [1, 0, 0]), (1, [1, 1, 0]), (5, [1, 1, 1])] {
        let fleet = Fleet::with(Transport::Network, 3, GatewayConfig { retries, ..GatewayConfig::default() }).await;
        check_error(fleet.router.post("/v1/completions?crash", BODY).await, 502, "failed before it replied").await;
        assert_eq!([0, 1, 2].map(|worker| fleet.workers[worker].received.lock().unwrap().len()), received);
        assert_eq!([0, 1, 2].map(|worker| fleet.metric("requests_in_flight", worker)), [0; 3]);
    }
}

#[tokio::test]
async fn an_unhealthy_worker_is_skipped_and_comes_back_with_no_index_entries() {
    for transport in TRANSPORTS {
        let fleet = Fleet::with(transport, 2, quick_checks()).await;
        assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 0);
        fleet.workers[0].health_status.store(503, Relaxed);
        eventually("the worker is down", || fleet.metric("worker_up", 0) == 0).await;
        assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 1);

        // A server with no `/health` at all counts as up.
        fleet.workers[0].health_status.store(404, Relaxed);
        eventually("the worker is up", || fleet.metric("worker_up", 0) == 1).await;
        assert_eq!(fleet.metric("indexed_tokens", 0), 0);
    }
}

#[tokio::test]
async fn client_errors_reach_the_client_and_leave_the_worker_in_rotation() {
    let fleet = Fleet::new(1).await;
    for _ in 0..20 {
        let response = fleet.router.post("/v1/completions?refuse", BODY).await;
        assert_eq!(response.status(), 400);
        assert_eq!(body_of(response).await, "the worker's own words");
    }
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 0);
}

#[tokio::test]
async fn a_declared_size_above_the_cap_is_refused_without_the_body() {
    let fleet = Fleet::new(1).await;
    let connection = fleet.router.open("POST /v1/completions HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n").await;
    let reply = read_until_closed(connection).await;
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("67108864 bytes"), "{reply}");
}

#[tokio::test]
async fn a_failure_inside_a_stream_counts_against_its_worker() {
    let error = "data: {\"error\":{\"message\":\"out of memory\",\"code\":500}}\n\n";
    let token = "data: {\"choices\":[{\"text\":\"a\"}]}\n\n";
    for (script, is_timed) in [(vec![error], false), (vec![token, error], true), (vec![token], true)] {
        let fleet = Fleet::new(1).await;
        fleet.workers[0].scripts.lock().unwrap().push_back(script.into_iter().map(str::to_owned).collect());
        body_of(fleet.router.post(COMPLETIONS, r#"{"prompt":"a b c d","stream":true}"#).await).await;
        assert_eq!(fleet.metric("failures_total", 0), 1);
        assert_eq!(fleet.series("time_to_first_token_seconds_count"), u64::from(is_timed));
    }
}
