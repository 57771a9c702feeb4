//! Models with sliding or recurrent layers, through the commands: tiny seeded checkpoints with a real tokenizer.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::precise::until;
use crate::publishing::ipc;
use crate::support::{COMPLETIONS, FILES, Server, cached_tokens, completion, failure, kvloom, tokens};

const RECURRENT: &str = "qwen3.5";
pub(crate) const FAMILIES: [&str; 3] = [RECURRENT, "gemma3", "mistral-sliding"];

pub(crate) fn model(family: &str) -> TempDir {
    let (folder, source) =
        (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../model/tests/data/families"));
    let files = fs::read_dir(source.join(family)).unwrap().map(|entry| entry.unwrap().path());
    for file in files.chain([FILES.tokenizer.clone()]) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

pub(crate) fn start(command: &str, model: &TempDir, flags: &[&str]) -> Server {
    Server::start(&[&[command, model.path().to_str().unwrap(), "--threads", "1"], flags].concat())
}

/// Tokens of the tiny vocabulary.
pub(crate) fn text(seed: u64, count: usize) -> Vec<u32> {
    tokens(seed, count).into_iter().map(|token| token % 40).collect()
}

pub(crate) fn scored(prompt: &[u32]) -> Value {
    let mut body = completion(prompt, 20);
    body["logprobs"] = json!(2);
    body
}

#[tokio::test]
async fn a_split_request_and_one_read_from_disk_get_the_same_reply() {
    for family in FAMILIES {
        let (model, folder, body) = (model(family), tempfile::tempdir().unwrap(), scored(&text(0, 700)));
        let on_disk = ["--kv-cache-dir", folder.path().to_str().unwrap()];
        let cold = start("engine", &model, &on_disk).reply(COMPLETIONS, &body).await;

        let prefill = start("engine", &model, &on_disk);
        let from_disk = prefill.reply(COMPLETIONS, &body).await;
        assert_eq!(
            (&from_disk["choices"], cached_tokens(&from_disk) >= 700 - 32),
            (&cold["choices"], true),
            "{family}"
        );

        let decode = start("engine", &model, &[]);
        let router = Server::start(&["route", &decode.url, "--prefill", &prefill.url, "--min-split-tokens", "0"]);
        assert_eq!(router.reply(COMPLETIONS, &body).await["choices"], cold["choices"], "{family}");
        assert!(decode.metric("kvloom_prefill_tokens_computed_total").await <= 32.0, "{family}");
    }
}

#[tokio::test]
async fn the_precise_index_knows_what_a_full_cache_can_reuse() {
    for family in FAMILIES {
        let (model, folder) = (model(family), tempfile::tempdir().unwrap());
        let (live, replay) = (ipc(folder.path(), "live"), ipc(folder.path(), "replay"));
        let config = json!({"publisher": "zmq", "endpoint": live, "replay_endpoint": replay}).to_string();
        let engine = start("engine", &model, &["--kv-events-config", &config, "--kv-cache-memory", "1MiB"]);
        let router = Server::start(&["route", &engine.url, "--kv-events", &live, "--kv-events-replay", &replay]);
        router.wait_for("kvloom_router_kv_events_complete", |value| value == 1.0).await;
        let predicted = async |body: &Value| {
            router.reply("/kvloom/explain", body).await["workers"][0]["matched_tokens"].as_u64().unwrap()
        };

        let (mut rng, mut sent, mut hits) = (fastrand::Rng::with_seed(0), vec![Vec::new()], 0);
        for seed in 0..40 {
            let base = &sent[rng.usize(..sent.len())];
            let prompt = [&base[..rng.usize(..=base.len().min(300))], &text(seed, rng.usize(40..150))].concat();
            let body = completion(&prompt, 1);
            let expected = predicted(&body).await;
            assert_eq!(cached_tokens(&engine.reply(COMPLETIONS, &body).await), expected, "{family}, request {seed}");
            // Events come in order, so once this short prompt is known, so is all that came before it.
            let marker = completion(&text(1000 + seed, 40), 1);
            engine.reply(COMPLETIONS, &marker).await;
            until("the events have come", async || predicted(&marker).await > 0).await;
            hits += expected;
            sent.push(prompt);
        }
        assert!(hits > 300, "{family}: {hits}");
    }
}

#[tokio::test]
async fn spans_on_a_recurrent_model_are_refused_with_the_reason() {
    let model = model(RECURRENT);
    let mut body = completion(&text(0, 50), 1);
    (body["span_starts"], body["cross_span_starts"]) = (json!([5]), json!([40]));
    let response = start("serve", &model, &[]).post(COMPLETIONS, &body).await;
    assert_eq!(response.status(), 400);
    assert!(response.text().await.unwrap().contains("recurrent layers"));
    let refused = kvloom(&["serve", model.path().to_str().unwrap(), "--port", "0", "--auto-spans", "##"]).output();
    assert!(failure(refused.unwrap()).contains("recurrent layers"));
}

#[tokio::test]
async fn a_batch_whose_short_prompts_end_first_does_not_fill_the_cache_on_its_way_to_disk() {
    let (model, folder) = (model("qwen3"), tempfile::tempdir().unwrap());
    let flags = ["--kv-cache-dir", folder.path().to_str().unwrap(), "--max-num-batched-tokens", "32"];
    let engine = start("engine", &model, &[&flags[..], &["--kv-cache-memory", "64KiB"]].concat());
    let context = engine.reply("/tokenize", &json!({"prompt": "a"})).await["max_model_len"].as_u64().unwrap() as usize;
    assert!((128..300).contains(&context), "the cache should be what limits the context: {context}");
    let prompts = [text(0, context / 2 + 20), text(1, context - 4), text(2, 17), text(3, 17)];
    let body = json!({"prompt": prompts, "max_tokens": 1});
    let reply = tokio::time::timeout(Duration::from_secs(120), engine.reply(COMPLETIONS, &body)).await.unwrap();
    assert_eq!(reply["choices"].as_array().unwrap().len(), 4);
}
