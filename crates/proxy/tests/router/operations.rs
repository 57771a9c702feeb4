use std::time::Duration;

use axum::response::Response;
use http::Request;
use kvloom_fleet::FleetConfig;
use kvloom_net::Timeouts;
use kvloom_proxy::{GatewayConfig, MISS_HEADER};
use kvloom_route::{PolicyConfig, QueueSize};
use serde_json::{Value, json};

use crate::support::*;

const BODY: &str = r#"{"prompt":[1,2,3,4,5]}"#;

async fn post_with(fleet: &Fleet, path: &str, header: (&str, &str), body: &Value) -> Response {
    fleet.router.send(Request::post(path).header(header.0, header.1).body(body.to_string().into()).unwrap()).await
}

#[tokio::test]
async fn a_full_queue_answers_429_and_a_held_request_may_leave_or_run() {
    let queue_limit = QueueSize { requests: 1, bytes: 1000 };
    let policy = PolicyConfig { max_in_flight: Some(1), queue_limit, ..PolicyConfig::default() };
    let fleet = Fleet::with(
        Transport::Network,
        1,
        GatewayConfig {
            fleet: FleetConfig { scheduler: policy.into(), ..FleetConfig::default() },
            ..GatewayConfig::default()
        },
    )
    .await;
    let running = fleet.router.post("/v1/completions?stall-stream", BODY).await;
    assert_eq!(fleet.router.post(COMPLETIONS, BODY.to_owned() + &" ".repeat(1000)).await.status(), 429);

    let request = format!("POST {COMPLETIONS} HTTP/1.1\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{{}}");
    let leaver = fleet.router.open(&request).await;
    eventually("it is held", || fleet.series("queue_requests") == 1).await;
    let shed = fleet.router.post(COMPLETIONS, BODY).await;
    assert_eq!((shed.status().as_u16(), shed.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    drop(leaver);
    eventually("it has left", || fleet.series("queue_bytes") == 0).await;

    let stayer = fleet.router.open(&request).await;
    eventually("another is held", || fleet.series("queue_requests") == 1).await;
    drop(running);
    assert!(read_until_closed(stayer).await.starts_with("HTTP/1.1 200"));
    assert_eq!((fleet.workers[0].received.lock().unwrap().len(), fleet.series("shed_total")), (2, 2));
}

#[tokio::test]
async fn a_request_goes_to_a_worker_of_its_model() {
    let fleet = Fleet::with(Transport::Network, 3, quick_checks()).await;
    for (worker, model) in fleet.workers.iter().zip(["a", "b", "a"]) {
        *worker.models.lock().unwrap() = json!({"data": [{"id": model}]}).to_string();
    }
    fleet.refresh().await;
    for (model, worker) in [("b", 1), ("a", 0), ("b", 1), ("a", 2)] {
        assert_eq!(fleet.worker_for(CHAT, &json!({"model": model}).to_string()).await, worker);
    }
    assert_eq!(fleet.router.post(CHAT, r#"{"model":"c"}"#).await.status(), 404);
    assert_eq!(json_of(fleet.router.get("/v1/models").await).await["data"], json!([{"id": "a"}, {"id": "b"}]));
}

#[tokio::test]
async fn the_index_follows_a_workers_metrics_and_shrugs_off_garbage() {
    let fleet = Fleet::with(Transport::Network, 1, quick_checks()).await;
    let show = async |page: String| {
        *fleet.workers[0].metrics.lock().unwrap() = page;
        fleet.refresh().await;
        ["index_capacity_tokens", "indexed_tokens", "worker_up"].map(|name| fleet.metric(name, 0))
    };
    let page = |blocks: &str, total: &str| {
        format!(
            "vllm:cache_config_info{{block_size=\"16\",num_gpu_blocks=\"{blocks}\"}} 1\nvllm:prompt_tokens_total {total}\n"
        )
    };
    fleet.worker_for(COMPLETIONS, BODY).await;
    assert_eq!(show(page("100", "50")).await, [1600, 5, 1]);
    for garbage in [page("-1", "NaN"), page("18446744073709551615", "x"), "vllm:cache_config_info{\0}}{".into()] {
        fleet.workers[0].models.lock().unwrap().clone_from(&garbage);
        assert_eq!(show(garbage).await, [1600, 5, 1]);
    }
    // It restarted between two checks.
    show(page("100", "50")).await;
    assert_eq!(show(page("100", "0")).await, [1600, 0, 1]);
}

#[tokio::test]
async fn a_client_needs_a_key_and_the_worker_gets_its_own() {
    let (api_keys, worker_key) =
        (["one", "two"].into_iter().map(|key| key.parse().unwrap()).collect(), "inner".parse().ok());
    let fleet = Fleet::with(
        Transport::Network,
        1,
        GatewayConfig { api_keys, fleet: FleetConfig { worker_key, ..FleetConfig::default() }, ..Default::default() },
    )
    .await;
    for (header, status) in [
        (("authorization", "Bearer one"), 200),
        (("x-api-key", "two"), 200),
        (("authorization", "Bearer inner"), 401),
        (("x-other", "one"), 401),
    ] {
        assert_eq!(post_with(&fleet, CHAT, header, &json!({})).await.status(), status, "{header:?}");
    }
    assert_eq!(post_with(&fleet, "/kvloom/workers", ("x-api-key", "one"), &json!({})).await.status(), 401);
    assert_eq!(fleet.router.get("/health").await.status(), 200);
    for request in fleet.workers[0].received.lock().unwrap().iter() {
        assert!(request.headers()["authorization"] == "Bearer inner" && !request.headers().contains_key("x-api-key"));
    }
}

#[tokio::test]
async fn workers_are_added_and_drained_while_requests_run() {
    assert_eq!(Fleet::new(1).await.router.get("/kvloom/workers").await.status(), 403);
    let fleet =
        Fleet::with(Transport::Network, 1, GatewayConfig { admin_key: "key".parse().ok(), ..quick_checks() }).await;
    let admin = async |path, url: &str| post_with(&fleet, path, ("x-api-key", "key"), &json!({"url": url})).await;
    let running = fleet.router.post("/v1/completions?stall-stream", BODY).await;

    let newcomer = Server::start(Worker::new().app(), Timeouts::default()).await;
    let url = format!("http://{}", newcomer.address);
    assert_eq!(admin("/kvloom/workers", "nonsense").await.status(), 400);
    assert_eq!(admin("/kvloom/workers/drain", &url).await.status(), 404);
    assert_eq!(json_of(admin("/kvloom/workers", &url).await).await["workers"][1]["up"], true);
    assert_eq!(admin("/kvloom/workers/drain", &fleet.names[0]).await.status(), 200);
    fleet.refresh().await;
    assert_eq!(fleet.router.post(COMPLETIONS, BODY).await.headers()["x-kvloom-worker"], url);
    assert_eq!(fleet.workers[0].stalled(), 1);

    drop(running);
    let leave = async {
        while json_of(admin("/kvloom/workers", &url).await).await["workers"][0]["url"] != url {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, leave).await.unwrap();
}

#[tokio::test]
async fn an_explanation_names_the_choice_and_runs_nothing() {
    let fleet = Fleet::new(2).await;
    fleet.worker_for(COMPLETIONS, "{}").await;
    assert_eq!(fleet.worker_for(COMPLETIONS, BODY).await, 1);
    for _ in 0..2 {
        let answer = json_of(fleet.router.post("/kvloom/explain", r#"{"prompt":[1,2,3,4,9,9]}"#).await).await;
        let of = |field| [0, 1].map(|worker| answer["workers"][worker][field].as_f64().unwrap());
        assert_eq!((&answer["choice"], of("matched_tokens")), (&json!(fleet.names[1]), [0.0, 4.0]));
        assert!(of("predicted_seconds")[1] < of("predicted_seconds")[0]);
    }
    assert_eq!([0, 1].map(|worker| fleet.metric("requests_total", worker)), [1, 1]);
    assert_eq!(fleet.router.post("/kvloom/explain", "{}").await.status(), 400);
}

#[tokio::test]
async fn a_miss_is_predicted_in_a_header_and_confirmed_in_a_metric() {
    let fleet = Fleet::new(1).await;
    let body = json!({"prompt": vec![7; 1000], "stream": true}).to_string();
    let usage = r#"{"prompt_tokens":1000,"prompt_tokens_details":{"cached_tokens":0}}"#;
    for (usage, predicted, confirmed) in [(usage, "new", [1, 0]), (usage, "none", [1, 1]), ("[-1]", "none", [1, 1])] {
        let script = ["data: {\"usa".into(), format!("ge\":{usage}}}\n\n"), "data: [DONE]\n\n".into()];
        fleet.workers[0].scripts.lock().unwrap().push_back(script.into());
        let response = fleet.router.post(COMPLETIONS, body.clone()).await;
        assert_eq!(
            (response.headers()[MISS_HEADER].to_str().unwrap(), response.headers()["x-request-id"].len()),
            (predicted, 32)
        );
        body_of(response).await;
        eventually("it has ended", || fleet.metric("requests_in_flight", 0) == 0).await;
        let counted = |reason| fleet.series(&format!("cache_misses_total{{reason=\"{reason}\"}}"));
        eventually("it is counted", || ["new", "stale-index"].map(counted) == confirmed).await;
    }
}

#[tokio::test]
async fn a_tenant_cannot_push_another_out_of_the_queue_by_its_priority() {
    let queue_limit = QueueSize { requests: 1, bytes: 1000 };
    let policy = PolicyConfig { max_in_flight: Some(1), queue_limit, ..PolicyConfig::default() };
    let api_keys = ["meek", "pushy"].into_iter().map(|key| key.parse().unwrap()).collect();
    let fleet = Fleet::with(
        Transport::Network,
        1,
        GatewayConfig {
            fleet: FleetConfig { scheduler: policy.into(), ..FleetConfig::default() },
            api_keys,
            ..GatewayConfig::default()
        },
    )
    .await;
    let _running = post_with(&fleet, "/v1/completions?stall-stream", ("x-api-key", "meek"), &json!({})).await;
    let held = async || {
        let request = Request::get("/kvloom/live").header("x-api-key", "meek").body(Default::default()).unwrap();
        json_of(fleet.router.send(request).await).await["held"] == 1
    };
    let request = format!("POST {COMPLETIONS} HTTP/1.1\r\nx-api-key: meek\r\ncontent-length: 2\r\n\r\n{{}}");
    let _waiting = fleet.router.open(&request).await;
    let pushed = async {
        while !held().await {}
        post_with(&fleet, COMPLETIONS, ("x-api-key", "pushy"), &json!({"priority": -9})).await.status()
    };
    assert_eq!(tokio::time::timeout(PATIENCE, pushed).await.unwrap(), 429);
}

#[tokio::test]
async fn a_tenants_priority_reaches_the_worker_only_if_it_yields() {
    let api_keys = ["one", "two"].into_iter().map(|key| key.parse().unwrap()).collect();
    let fleet = Fleet::with(Transport::Network, 1, GatewayConfig { api_keys, ..GatewayConfig::default() }).await;
    for (asked, sent) in [(-3, 0), (3, 3)] {
        post_with(&fleet, COMPLETIONS, ("x-api-key", "one"), &json!({"priority": asked, "prompt": "a"})).await;
        let received = fleet.workers[0].received.lock().unwrap().pop().unwrap();
        assert_eq!(received.body(), &json!({"priority": sent, "prompt": "a"}).to_string());
    }
}
