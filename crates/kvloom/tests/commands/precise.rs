//! The router's precise index, held against what real engines say that they had cached.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::publishing::{ipc, small_engine};
use crate::support::{CHAT, COMPLETIONS, MODEL, Server, cached_tokens, completion, failure, kvloom, tokens};

const PATIENCE: Duration = Duration::from_secs(900);

pub(crate) async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A worker that is sent requests behind its router's back, so that events are all that the router can know them by.
struct Witness {
    router: Server,
    worker: String,
}

impl Witness {
    async fn start(worker: &str, flags: &[&str]) -> Self {
        let router = Server::start(&[&["route", worker, "--health-interval-ms", "100"], flags].concat());
        let witness = Self { router, worker: worker.into() };
        witness.until_followed().await;
        witness
    }

    async fn until_followed(&self) {
        for gauge in ["kvloom_router_worker_up", "kvloom_router_kv_events_complete"] {
            until(gauge, async || self.router.metric(gauge).await == 1.0).await;
        }
    }

    /// The stream ends before a health check fails, and a new one opens before the worker serves.
    async fn until_lost(&self) {
        for gauge in ["kvloom_router_kv_events_connected", "kvloom_router_worker_up"] {
            self.router.wait_for(gauge, |value| value == 0.0).await;
        }
    }

    async fn predicted(&self, body: &Value) -> (u64, u64) {
        let answer = self.router.post("/kvloom/explain", body).await.json::<Value>().await.unwrap();
        [&answer["workers"][0]["matched_tokens"], &answer["prompt_tokens"]].map(|n| n.as_u64().unwrap_or(0)).into()
    }

    /// Returns the reply, once the router has seen its prompt stored.
    async fn run(&self, path: &str, body: &Value, block: u64) -> Value {
        let response = self.router.client.post(format!("{}{path}", self.worker)).json(body).send().await.unwrap();
        let reply: Value = response.json().await.unwrap();
        let total = reply["usage"]["prompt_tokens"].as_u64().unwrap_or_else(|| panic!("{reply}"));
        until("its blocks are indexed", async || self.predicted(body).await == ((total - 1) / block * block, total))
            .await;
        reply
    }

    /// Returns the tokens that were cached.
    async fn agrees_on(&self, prompt: &[u32], block: usize) -> usize {
        let body = completion(prompt, 1);
        let predicted = self.predicted(&body).await.0;
        assert_eq!(predicted, cached_tokens(&self.run(COMPLETIONS, &body, block as u64).await));
        predicted as usize
    }

    /// In a cache of eight blocks, the second prompt evicts the tail of the first.
    async fn agrees_on_an_eviction(&self, block: usize) {
        let first = tokens(100, 5 * block + 1);
        self.agrees_on(&first, block).await;
        self.agrees_on(&tokens(101, 4 * block + 1), block).await;
        assert_eq!(self.agrees_on(&first, block).await, 3 * block);
    }

    /// Random prompts that extend, fork and evict each other.
    async fn agrees(&self, seed: u64, count: usize, block: usize) {
        let (mut rng, mut sent) = (fastrand::Rng::with_seed(seed), Vec::<Vec<u32>>::new());
        for _ in 0..count {
            let base = sent.len().checked_sub(rng.usize(1..4)).map_or(&[][..], |earlier| &sent[earlier]);
            let kept = &base[..base.len().min(rng.usize(..7) * block)];
            let prompt = [kept, &tokens(rng.u64(..), rng.usize(1..7 * block - kept.len()))].concat();
            self.agrees_on(&prompt, block).await;
            sent.push(prompt);
        }
    }

    /// Text, which the router has to have tokenized, with and without a salt.
    async fn agrees_on_chats(&self, block: u64) {
        let plain = json!({"messages": [{"role": "user", "content": "Name a river in France."}], "max_tokens": 1});
        let mut salted = plain.clone();
        salted["cache_salt"] = json!("tenant");
        for (body, hit) in [(&plain, false), (&salted, false), (&plain, true), (&salted, true)] {
            let predicted = self.predicted(body).await.0;
            assert_eq!((predicted, predicted > 0), (cached_tokens(&self.run(CHAT, body, block).await), hit));
        }
    }
}

#[tokio::test]
async fn the_index_agrees_with_an_engine_through_eviction_and_restarts() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
    let (live, replay) = (ipc(folder.path(), "live"), ipc(folder.path(), "replay"));
    let config = json!({"enable_kv_cache_events": true, "endpoint": live, "replay_endpoint": replay});
    let (engine, flags) = (small_engine(&config, &port), ["--kv-events", &live, "--kv-events-replay", &replay]);
    let witness = Witness::start(&engine.url, &flags).await;
    witness.agrees_on_an_eviction(16).await;
    witness.agrees(1, 8, 16).await;
    witness.agrees_on_chats(16).await;

    let warm = completion(&tokens(7, 40), 1);
    witness.run(COMPLETIONS, &warm, 16).await;
    let witness = Witness::start(&engine.url, &flags).await;
    until("a new router has caught up", async || witness.predicted(&warm).await == (32, 40)).await;

    drop(engine);
    witness.until_lost().await;
    let _engine = small_engine(&config, &port);
    witness.until_followed().await;
    assert_eq!(witness.predicted(&warm).await, (0, 40));
    witness.agrees(2, 4, 16).await;
}

#[tokio::test]
async fn a_request_goes_to_the_rank_that_says_it_holds_its_prefix() {
    let folder = tempfile::tempdir().unwrap();
    let (live, replay) = (ipc(folder.path(), "live"), ipc(folder.path(), "replay"));
    let config = json!({"publisher": "zmq", "endpoint": live, "replay_endpoint": replay}).to_string();
    let ranks = ["--data-parallel-size", "3"];
    let engine = Server::start(&[&["engine", MODEL, "--kv-events-config", &config], &ranks[..]].concat());
    let prompt = tokens(0, 40);
    assert_eq!(engine.on_rank(&[("x-data-parallel-rank", "2")], &completion(&prompt[..33], 1)).await, (2, 0));
    let events = ["--kv-events", &live, "--kv-events-replay", &replay];
    let router = Server::start(&[&["route", &engine.url], &events[..], &ranks].concat());
    router.wait_for("kvloom_router_kv_events_tokens", |tokens| tokens == 32.0).await;
    assert_eq!(router.on_rank(&[], &completion(&prompt, 1)).await, (2, 32));
}

#[test]
fn workers_cannot_share_an_endpoint() {
    let flags = ["route", "http://127.0.0.1:1", "http://127.0.0.1:2", "--port", "0", "--kv-events", "3"];
    assert!(failure(kvloom(&flags).output().unwrap()).contains("cannot both publish at tcp://127.0.0.1:3"));
}

/// vLLM and the processes that it starts.
struct Vllm(Child);

impl Drop for Vllm {
    fn drop(&mut self) {
        _ = Command::new("kill").args(["-KILL", "--", &format!("-{}", self.0.id())]).status();
        _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs the command that serves a model with vLLM in KVLOOM_VLLM, such as `vllm serve MODEL`"]
async fn the_index_agrees_with_vllm_through_eviction_and_a_restart() {
    let command = std::env::var("KVLOOM_VLLM").expect("KVLOOM_VLLM is set");
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let (live, replay) = (ipc(folder.path(), "live"), format!("tcp://127.0.0.1:{}", free_port()));
    let config =
        json!({"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": live, "replay_endpoint": replay});
    // vLLM keeps one of its blocks for itself.
    let script = format!(
        "exec {command} --host 127.0.0.1 --port {port} --enforce-eager --max-model-len 256 --block-size 32 \
         --num-gpu-blocks-override 9 --enable-prompt-tokens-details --kv-events-config '{config}'"
    );
    let start = || Vllm(Command::new("sh").args(["-c", &script]).process_group(0).spawn().unwrap());
    let (vllm, url) = (start(), format!("http://127.0.0.1:{port}"));
    let flags = ["--kv-events", &live, "--kv-events-replay", &replay];
    let witness = Witness::start(&url, &flags).await;
    witness.agrees_on_an_eviction(32).await;
    witness.agrees(1, 8, 32).await;
    witness.agrees_on_chats(32).await;

    let warm = completion(&tokens(7, 70), 1);
    witness.run(COMPLETIONS, &warm, 32).await;
    let witness = Witness::start(&url, &flags).await;
    until("a new router has caught up", async || witness.predicted(&warm).await == (64, 70)).await;

    drop(vllm);
    witness.until_lost().await;
    let _vllm = start();
    witness.until_followed().await;
    assert_eq!(witness.predicted(&warm).await, (0, 70));
    assert_eq!(cached_tokens(&witness.run(COMPLETIONS, &warm, 32).await), 0);
    witness.agrees(3, 4, 32).await;
}
