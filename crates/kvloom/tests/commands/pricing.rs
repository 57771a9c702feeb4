//! The router prices pulls and disk tiers from what real engines tell it.

use serde_json::Value;

use crate::support::{COMPLETIONS, Server, cached_tokens, completion, tokens};
use crate::transfer::engine;

/// The reply's miss reason, and its cached tokens.
async fn ask(router: &Server, body: &Value) -> (String, u64) {
    let response = router.post(COMPLETIONS, body).await;
    let miss = response.headers()["x-kvloom-miss"].to_str().unwrap().to_owned();
    (miss, cached_tokens(&response.json().await.unwrap()))
}

#[tokio::test]
async fn engines_pull_by_default_and_the_router_shows_it_and_learns_its_speed() {
    let engines = [(); 2].map(|()| engine(&[]));
    let usual = ["route", &engines[0].url, &engines[1].url, "--policy=round-robin", "--health-interval-ms=50"];
    let (router, body) = (Server::start(&usual), completion(&tokens(0, 200), 1));
    assert_eq!(ask(&router, &body).await, ("new".into(), 0));
    let explained = router.reply("/kvloom/explain", &body).await;
    assert_eq!((&explained["miss"], &explained["source"]), (&"pulled".into(), &explained["workers"][0]["worker"]));
    let puller = &explained["workers"][1];
    assert_eq!((&puller["matched_tokens"], &puller["pulled_tokens"]), (&0.into(), &200.into()));
    assert_eq!(ask(&router, &body).await, ("pulled".into(), 192));
    assert_eq!(router.metric("kvloom_router_pulled_tokens_total").await, 200.0);
    router.wait_for("kvloom_router_pull_tokens_per_second", |rate| rate > 0.0).await;

    let (router, body) = (Server::start(&[&usual[..], &["--no-pulls"]].concat()), completion(&tokens(1, 200), 1));
    ask(&router, &body).await;
    assert_eq!(ask(&router, &body).await, ("routed-away".into(), 0));
}

#[tokio::test]
async fn a_prompt_that_has_left_memory_is_matched_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    // Its memory holds 352 tokens.
    let engine = engine(&["--kv-cache-memory=8MiB", "--kv-cache-dir", folder.path().to_str().unwrap()]);
    let router = Server::start(&["route", &engine.url, "--health-interval-ms=50"]);
    let bodies = [0, 1, 2].map(|seed| completion(&tokens(seed, 200), 1));
    for body in &bodies {
        ask(&router, body).await;
    }
    let explained = router.reply("/kvloom/explain", &bodies[0]).await;
    assert_eq!(explained["workers"][0]["loaded_tokens"], 200);
    assert_eq!(ask(&router, &bodies[0]).await, ("loaded".into(), 192));
    router.wait_for("kvloom_router_load_tokens_per_second", |rate| rate > 0.0).await;
}
