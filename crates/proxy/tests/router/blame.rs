//! A worker is blamed only for its own faults.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::to_bytes;
use kvloom_fleet::FleetConfig;
use kvloom_proxy::GatewayConfig;
use serde_json::json;
use tokio::time::timeout;

use crate::support::*;

const BODY: &str = r#"{"model":"big","prompt":"a b c"}"#;

#[tokio::test]
async fn requests_that_fail_everywhere_open_no_breaker() {
    let fleet = Fleet::new(5).await;
    for number in 0..20 {
        let body = json!({"prompt": format!("{number} is poison")}).to_string();
        assert_eq!(fleet.router.post("/v1/completions?crash", body).await.status(), 502);
        assert!((0..5).all(|worker| fleet.metric("breaker_open", worker) == 0));
    }
}

#[tokio::test]
async fn a_worker_that_delivers_tokens_stays_up_however_slow_its_health_check() {
    let fleet = Fleet::with(
        Transport::Network,
        1,
        GatewayConfig {
            fleet: FleetConfig { health_timeout: Duration::from_secs(1), ..quick_checks().fleet },
            ..quick_checks()
        },
    )
    .await;
    let reader = tokio::spawn(body_of(fleet.router.post("/v1/completions?trickle", BODY).await));
    fleet.workers[0].health_status.store(0, Relaxed);
    fleet.refresh().await;
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 0);
    reader.abort();
    eventually("the silent worker is down", || fleet.metric("worker_up", 0) == 0).await;
}

#[tokio::test]
async fn a_worker_that_fails_its_checks_loses_its_stalled_streams_and_keeps_the_rest() {
    let config = GatewayConfig {
        fleet: FleetConfig { worker_timeout: Some(Duration::from_secs(1)), ..quick_checks().fleet },
        ..quick_checks()
    };
    let fleet = Fleet::with(Transport::Network, 1, config).await;
    let moving = tokio::spawn(body_of(fleet.router.post("/v1/completions?trickle", BODY).await));
    let stalled = fleet.router.post("/v1/completions?stall-stream", BODY).await;
    let _unanswered = fleet.router.open("POST /v1/completions?stall HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}").await;
    eventually("both have reached the worker", || fleet.workers[0].stalled() == 2).await;
    fleet.workers[0].health_status.store(503, Relaxed);
    assert!(timeout(PATIENCE, to_bytes(stalled.into_body(), usize::MAX)).await.unwrap().is_err());
    fleet.refresh().await;
    assert_eq!((fleet.metric("requests_in_flight", 0), moving.is_finished()), (2, false));
}

#[tokio::test]
async fn a_models_name_is_refused_only_when_every_worker_is_up() {
    // Workers that list the same are asked about an unlisted name, and those that differ are not.
    for lists in [["a", "a"], ["a", "b"]] {
        let fleet = Fleet::with(Transport::Network, 3, quick_checks()).await;
        let list = |worker: usize, id: &str| {
            *fleet.workers[worker].models.lock().unwrap() = json!({"data": [{"id": id}]}).to_string();
        };
        for (worker, id) in lists.into_iter().enumerate() {
            list(worker, id);
            fleet.workers[worker].lacks_model.store(true, Relaxed);
        }
        fleet.workers[2].health_status.store(503, Relaxed);
        eventually("it is loading", || fleet.metric("worker_up", 2) == 0).await;
        fleet.refresh().await;
        let response = fleet.router.post(COMPLETIONS, BODY).await;
        assert_eq!((response.status().as_u16(), response.headers().contains_key("retry-after")), (503, true));

        list(2, "big");
        fleet.workers[2].health_status.store(200, Relaxed);
        eventually("it has loaded", || fleet.metric("worker_up", 2) == 1).await;
        assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 2);
        assert_eq!(fleet.router.post(COMPLETIONS, r#"{"model":"typo"}"#).await.status(), 404);
    }
}

#[tokio::test]
async fn workers_that_list_no_models_are_each_asked_before_a_name_is_refused() {
    let fleet = Fleet::new(3).await;
    fleet.workers[..2].iter().for_each(|worker| worker.lacks_model.store(true, Relaxed));
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 2);
    fleet.workers[2].lacks_model.store(true, Relaxed);
    assert_eq!(fleet.router.post(COMPLETIONS, BODY).await.status(), 404);
}
