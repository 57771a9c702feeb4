//! Pulls through the router, the sidecar and `serve`.

use std::future::pending;

use axum::Json;
use axum::body::Bytes;
use kvloom_api::ApiType;
use kvloom_net::{Timeouts, serve};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use super::{DENSE, FAILED, PULLED, SOURCE, address, engine, salted, sidecar};
use crate::hybrids::{FAMILIES, model, scored, start, text};
use crate::split::STORY;
use crate::split::identity::{repeatable, with_logprobs};
use crate::support::{COMPLETIONS, Server, cached_tokens, tokens};
use crate::transfer::{self, COMPUTED, holds_nothing};

/// A config that places requests at random, and names whoever has more of the prompt as the source.
fn scattering() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let plugins = [json!({"type": "p2p-source-producer"}), json!({"type": "random-picker"})];
    let config = json!({"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig", "plugins": plugins});
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

fn flag(config: &NamedTempFile) -> String {
    format!("--picker-config={}", config.path().display())
}

/// Sends a request until it lands on a second worker or rank. Returns the first place, its reply, and the second's.
async fn on_two(router: &Server, path: &str, body: &Value) -> ((String, usize), Value, Value) {
    let ask = async || {
        let response = router.post(path, body).await;
        let [worker, rank] = ["x-kvloom-worker", "x-kvloom-rank"].map(|name| response.headers().get(name).cloned());
        assert!(response.headers().contains_key("x-kvloom-miss"), "{:?}", response.text().await);
        let rank = rank.map_or(0, |rank| rank.to_str().unwrap().parse().unwrap());
        ((worker.unwrap().to_str().unwrap().to_owned(), rank), response.json::<Value>().await.unwrap())
    };
    let (first, cold) = ask().await;
    for _ in 0..100 {
        let (place, reply) = ask().await;
        if place != first {
            return (first, cold, reply);
        }
    }
    panic!("every request went to {first:?}");
}

/// A reply less its usage, in which a pull shows as cached tokens.
fn answer(mut reply: Value) -> Value {
    reply["usage"].take();
    repeatable(reply)
}

#[tokio::test]
async fn every_api_pulls_through_the_router_and_through_sidecars() {
    let engines = [(); 2].map(|()| transfer::engine(&["--api-key", "secret"]));
    let config = scattering();
    let router = Server::start(&["route", &engines[0].url, &engines[1].url, "--worker-api-key=secret", &flag(&config)]);
    let [holder, puller] = [&engines[0], &engines[1]].map(|engine| sidecar(engine, &[]));
    let key = ("authorization", "Bearer secret");
    let pulled = async || {
        let mut total = 0.0;
        for engine in &engines {
            let page = engine.client.get(format!("{}/metrics", engine.url)).header(key.0, key.1).send().await.unwrap();
            let page = page.text().await.unwrap();
            total += kvloom_api::scrape::samples(&page, &[PULLED]).map(|(_, tokens)| tokens).sum::<f64>();
        }
        total
    };
    for api in ApiType::ALL {
        let (path, body) = (api.path(), with_logprobs(api, &STORY.repeat(3), &tokens(0, 150)));
        let before = pulled().await;
        let (_, cold, routed) = on_two(&router, path, &salted(&body, path)).await;
        let (cold, between) = (answer(cold), pulled().await);
        assert_eq!(answer(routed), cold, "{path}");

        let body = salted(&body, &format!("sidecar {path}"));
        let cold = answer(holder.post_with(path, &[key], &body).await.json().await.unwrap());
        let reply = puller.post_with(path, &[key, (SOURCE, &address(&holder))], &body).await;
        assert_eq!(answer(reply.json().await.unwrap()), cold, "{path}");
        assert!(between - before >= 128.0 && pulled().await - between >= 128.0, "{path}");
    }
}

#[tokio::test]
async fn a_router_before_sidecars_names_the_source_and_counts_the_pull_as_no_miss() {
    let (model, config, body) = (model(DENSE), scattering(), scored(&text(0, 700)));
    let engines = [engine(&model), engine(&model)];
    let sidecars = engines.each_ref().map(|engine| sidecar(engine, &[]));
    let router = Server::start(&["route", &sidecars[0].url, &sidecars[1].url, &flag(&config)]);
    let (_, cold, pulled) = on_two(&router, COMPLETIONS, &body).await;
    assert_eq!((&pulled["choices"], cached_tokens(&pulled)), (&cold["choices"], 688));
    let page = router.get("/metrics").await.text().await.unwrap();
    assert!(page.contains(r#"reason="new""#) && !page.contains(r#"reason="pulled""#), "{page}");
}

#[tokio::test]
async fn the_engines_and_the_ranks_of_one_process_pull_from_each_other() {
    let (model, config, body) = (model(DENSE), scattering(), scored(&text(0, 700)));
    let ranks = start("engine", &model, &["--data-parallel-size=2"]);
    let router = Server::start(&["route", &ranks.url, "--data-parallel-size=2", &flag(&config)]);
    let served = ["--workers=2", "--data-parallel-size=2"].map(|size| start("serve", &model, &[size, &flag(&config)]));
    for (front, engines) in [(&router, &ranks), (&served[0], &served[0]), (&served[1], &served[1])] {
        let (_, cold, pulled) = on_two(front, COMPLETIONS, &body).await;
        assert_eq!((&pulled["choices"], cached_tokens(&pulled)), (&cold["choices"], 688));
        assert_eq!(engines.metric(PULLED).await, 688.0);
        holds_nothing(engines).await;
    }
}

#[tokio::test]
async fn a_prefill_leg_pulls_what_it_hands_over() {
    for family in FAMILIES.into_iter().chain([DENSE]) {
        let (model, body) = (model(family), scored(&text(0, 700)));
        let (source, prefill, decode) = (engine(&model), engine(&model), engine(&model));
        let cold = source.reply(COMPLETIONS, &body).await;
        let headers = [(SOURCE, &*address(&source)), ("x-prefiller-host-port", &*address(&prefill))];
        let split: Value = sidecar(&decode, &[]).post_with(COMPLETIONS, &headers, &body).await.json().await.unwrap();
        assert_eq!(split["choices"], cold["choices"], "{family}");
        assert!(cached_tokens(&split) >= 700 - 32, "{family}");
        for engine in [&prefill, &decode] {
            assert!(engine.metric(COMPUTED).await <= 32.0 && engine.metric(FAILED).await == 0.0, "{family}");
        }
    }
}

#[tokio::test]
async fn the_router_names_a_source_to_a_prefill_worker() {
    let (model, body, config) = (model(DENSE), scored(&text(0, 700)), NamedTempFile::new().unwrap());
    let text = "apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
- {type: p2p-source-producer}
- {type: always-disagg-pd-decider}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
- {type: prefill-filter}
- {type: decode-filter}
- {type: random-picker}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: random-picker}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: random-picker}]}";
    std::fs::write(&config, text).unwrap();
    let served = start("serve", &model, &["--prefill=2", &flag(&config)]);
    let cold = served.reply(COMPLETIONS, &body).await;
    for _ in 0..30 {
        let reply = served.reply(COMPLETIONS, &body).await;
        assert_eq!((&reply["choices"], cached_tokens(&reply)), (&cold["choices"], 688));
    }
    assert_eq!(served.metric(PULLED).await, 688.0);
}

/// A stand-in for vLLM, which answers with the body that it was sent.
async fn echo() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let echo = async |body: Bytes| Json(serde_json::from_slice::<Value>(&body).unwrap_or_default());
    tokio::spawn(serve(listener, axum::Router::new().fallback(echo), Timeouts::default(), pending()));
    url
}

// The workers must answer while this thread waits for a router to start.
#[tokio::test(flavor = "multi_thread")]
async fn vllm_is_told_the_port_of_the_holders_rank() {
    let (worker, config) = (echo().await, scattering());
    for (port, first) in [(None, 5710), (Some("--p2p-connector-port=7777"), 7777)] {
        let usual = ["route", &worker, "--kv-connector=offloading", "--data-parallel-size=2", &flag(&config)];
        let (router, mut holders) = (Server::start(&[&usual[..], port.as_slice()].concat()), [false; 2]);
        for seed in 0..40 {
            let ((_, rank), cold, pulling) = on_two(&router, COMPLETIONS, &scored(&tokens(seed, 300))).await;
            let source = &pulling["kv_transfer_params"]["remote_kv_source"];
            assert!(cold["kv_transfer_params"].is_null() && source["kv_request_id"].is_string(), "{pulling}");
            assert_eq!((&source["remote_host"], &source["remote_port"]), (&json!("127.0.0.1"), &json!(first + rank)));
            holders[rank] = true;
        }
        assert_eq!(holders, [true; 2]);
    }
}
