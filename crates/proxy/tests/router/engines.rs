//! Where other engines differ from kvloom's. The `tests/peers` suite runs the real ones.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::support::*;

const GENERATE: &str = "/generate";

fn sglang_models(adapters: &[&str]) -> String {
    let adapters = adapters.iter().map(|id| json!({"id": id, "parent": "m", "owned_by": "sglang"}));
    json!({"data": Vec::from_iter([json!({"id": "m", "owned_by": "sglang"})].into_iter().chain(adapters))}).to_string()
}

#[tokio::test]
async fn each_engines_own_routes_are_forwarded() {
    let fleet = Fleet::new(1).await;
    for path in [GENERATE, "/v1/tokenize", "/v1/classify", "/v2/embed", "/v1/chat/completions/batch", "/completion"] {
        let body = r#"{"messages": [[{"role": "user", "content": "a"}]]}"#;
        assert_eq!(body_of(fleet.router.post(path, body).await).await, "ok", "{path}");
        let received = fleet.workers[0].received.lock().unwrap().pop().unwrap();
        assert_eq!((received.uri().path(), &received.body()[..]), (path, body.as_bytes()));
    }
    for path in ["/flush_cache", "/load_lora_adapter", "/slots/0"] {
        assert_eq!(fleet.router.post(path, "{}").await.status(), 404, "{path}");
    }
}

#[tokio::test]
async fn sglangs_generate_names_its_rank_in_the_body() {
    let mut config = quick_checks();
    config.fleet.data_parallel_size = 2;
    let fleet = Fleet::with(Transport::Network, 1, config).await;
    for (path, expected) in [(GENERATE, r#"{"text":"a","routed_dp_rank":1}"#), (COMPLETIONS, r#"{"text":"a"}"#)] {
        let request = http::Request::post(path).header("x-data-parallel-rank", 1).body(r#"{"text":"a"}"#.into());
        assert_eq!(fleet.router.send(request.unwrap()).await.status(), 200);
        assert_eq!(fleet.workers[0].received.lock().unwrap().pop().unwrap().body(), expected);
    }
}

#[tokio::test]
async fn an_adapter_goes_to_the_sglang_that_has_it() {
    let fleet = Fleet::with(Transport::Network, 3, quick_checks()).await;
    for (worker, adapters) in fleet.workers.iter().zip([&[][..], &["sql"], &["law"]]) {
        *worker.models.lock().unwrap() = sglang_models(adapters);
    }
    fleet.refresh().await;
    for (number, (path, names)) in [
        (COMPLETIONS, json!({"model": "m:sql"})),
        (COMPLETIONS, json!({"model": "m", "lora_path": "sql"})),
        (GENERATE, json!({"lora_path": "sql"})),
    ]
    .iter()
    .cycle()
    .take(9)
    .enumerate()
    {
        let mut body: Value = names.clone();
        body[if *path == GENERATE { "text" } else { "prompt" }] = number.to_string().into();
        assert_eq!(fleet.worker_for(path, &body.to_string()).await, 1, "{body}");
    }
}

#[tokio::test]
async fn sglang_is_asked_whether_it_is_ready_and_not_to_generate() {
    let fleet = Fleet::with(Transport::Network, 1, quick_checks()).await;
    let worker = &fleet.workers[0];
    *worker.models.lock().unwrap() = sglang_models(&[]);
    // A version that lacks `/ready` is still checked.
    fleet.refresh().await;

    worker.ready_status.store(503, Relaxed);
    eventually("it is down", || fleet.metric("worker_up", 0) == 0).await;
    let checks = worker.health_checks.load(Relaxed);
    worker.ready_status.store(200, Relaxed);
    eventually("it is up", || fleet.metric("worker_up", 0) == 1).await;
    assert_eq!(worker.health_checks.load(Relaxed), checks);
}
