use axum::http::Request;
use kvloom_worker::{Metrics, WorkerOptions};
use serde_json::json;

use crate::{CHAT, COMPLETIONS, CONTEXT, SHARED, Server, json_of, text_of};

#[tokio::test]
async fn health_and_version_answer() {
    assert_eq!(SHARED.get("/health").await.status(), 200);
    assert_eq!(json_of(SHARED.get("/version").await).await, json!({"version": env!("CARGO_PKG_VERSION")}));
}

#[tokio::test]
async fn every_served_name_is_listed_and_accepted() {
    let options = WorkerOptions { model_names: vec!["main".into(), "alias".into()], ..WorkerOptions::new("") };
    let server = Server::with(options, &Metrics::default(), 0);
    let models = json_of(server.get("/v1/models").await).await["data"].take();
    assert_eq!(
        json!([models[0]["id"], models[1]["id"], models[1]["max_model_len"]]),
        json!(["main", "alias", CONTEXT])
    );
    assert_eq!(json_of(server.get("/v1/models/alias").await).await, models[1]);
    assert_eq!(server.get("/v1/models/other").await.status(), 404);
    for spelling in [crate::MODEL, &crate::MODEL.replace('/', "%2F")] {
        assert_eq!(json_of(SHARED.get(&format!("/v1/models/{spelling}")).await).await["id"], crate::MODEL);
    }
    assert_eq!(server.reply(COMPLETIONS, json!({"model": "alias", "max_tokens": 1})).await["model"], "main");
}

#[tokio::test]
async fn a_request_id_names_the_reply() {
    let request = Request::post(COMPLETIONS).header("x-request-id", "a\"b");
    let response =
        SHARED.send(request.body(r#"{"prompt": "a", "max_tokens": 1, "request_id": "c"}"#.into()).unwrap()).await;
    assert_eq!(response.headers()["x-request-id"], "a\"b");
    assert_eq!(json_of(response).await["id"], "cmpl-a\"b");
    assert_eq!(SHARED.reply(COMPLETIONS, json!({"max_tokens": 1, "request_id": "c"})).await["id"], "cmpl-c");
}

#[tokio::test]
async fn cached_tokens_count_only_reuse_from_requests_with_the_same_salt() {
    for (salt, cached) in [("one", 0), ("one", 32), ("two", 0)] {
        let usage = SHARED.reply(CHAT, json!({"cache_salt": salt, "n": 4, "max_tokens": 1})).await["usage"].take();
        assert_eq!(usage["prompt_tokens_details"], json!({"cached_tokens": cached, "recomputed_tokens": 0}));
        assert_eq!(json!([usage["prompt_tokens"], usage["completion_tokens"]]), json!([37, 4]));
    }
}

#[tokio::test]
async fn workers_share_a_metrics_page_and_count_their_own_work() {
    let metrics = Metrics::default();
    let [idle, busy] = [0, 1].map(|index| Server::with(WorkerOptions::new("a\"b\n"), &metrics, index));
    for _ in 0..2 {
        busy.reply(CHAT, json!({"max_tokens": 3})).await;
    }
    let expected = [
        ("kvloom_prefill_tokens_computed_total", 42.0),
        ("vllm:prompt_tokens_total", 74.0),
        ("vllm:prompt_tokens_cached_total", 32.0),
        ("vllm:prefix_cache_queries_total", 74.0),
        ("vllm:prefix_cache_hits_total", 32.0),
        ("vllm:generation_tokens_total", 6.0),
        ("vllm:request_generation_tokens_sum", 6.0),
        ("vllm:time_to_first_token_seconds_count", 2.0),
        ("vllm:inter_token_latency_seconds_count", 4.0),
        ("vllm:e2e_request_latency_seconds_count", 2.0),
        ("vllm:num_requests_running", 0.0),
        ("vllm:kv_cache_usage_perc", 0.0),
    ];
    for (name, value) in expected {
        let series = |engine| format!(r#"{name}{{engine="{engine}",model_name="a\"b\n"}}"#);
        assert_eq!((idle.metric(&series(0)).await, idle.metric(&series(1)).await), (0.0, value), "{name}");
    }
    let config = r#"vllm:cache_config_info{block_size="16",enable_prefix_caching="True",engine="1""#;
    assert_eq!(idle.metric(config).await, 1.0);
    let page = text_of(kvloom_api::metrics_response(&metrics.registry())).await;
    assert!(page.matches("# TYPE vllm:num_requests_running ").count() == 1 && page.ends_with("# EOF\n"));
}
