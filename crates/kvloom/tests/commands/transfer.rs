//! KV between real engines in separate processes, with the test as the proxy.

use std::net::TcpListener;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

use crate::support::{COMPLETIONS, MODEL, Server, cached_tokens, completion, tokens};

pub(crate) const COMPUTED: &str = "kvloom_prefill_tokens_computed_total";

pub(crate) fn engine(flags: &[&str]) -> Server {
    Server::start(&[&["engine", MODEL, "--threads", "1"], flags].concat())
}

pub(crate) fn with(mut body: Value, key: &str, value: Value) -> Value {
    body[key] = value;
    body
}

fn request(prompt: &[u32]) -> Value {
    with(completion(prompt, 3), "logprobs", json!(2))
}

async fn offer(prefill: &Server, prompt: &[u32]) -> Value {
    let params = json!({"do_remote_decode": true, "do_remote_prefill": false, "remote_engine_id": null});
    prefill.reply(COMPLETIONS, &with(completion(prompt, 1), "kv_transfer_params", params)).await["kv_transfer_params"]
        .take()
}

async fn decode_leg(decode: &Server, prompt: &[u32], offer: Value) -> Value {
    decode.reply(COMPLETIONS, &with(request(prompt), "kv_transfer_params", offer)).await
}

pub(crate) async fn holds_nothing(engine: &Server) {
    for gauge in ["kvloom_kv_leases", "vllm:kv_cache_usage_perc", "vllm:num_requests_running"] {
        engine.wait_for(gauge, |value| value == 0.0).await;
    }
}

#[tokio::test]
async fn decode_pulls_only_the_blocks_that_it_lacks() {
    let (prefill, decode) = (engine(&[]), engine(&[]));
    let prompt = tokens(0, 100);
    for (len, pulled, computed, cached) in [(48, 2.0, 16.0, 0), (100, 5.0, 20.0, 48), (100, 5.0, 24.0, 96)] {
        let reply = decode_leg(&decode, &prompt[..len], offer(&prefill, &prompt[..len]).await).await;
        assert_eq!(cached_tokens(&reply), cached);
        assert_eq!(
            (decode.metric("kvloom_kv_blocks_pulled_total").await, decode.metric(COMPUTED).await),
            (pulled, computed)
        );
        holds_nothing(&prefill).await;
        assert_eq!(reply["choices"], prefill.reply(COMPLETIONS, &request(&prompt[..len])).await["choices"]);
    }
    assert_eq!(prefill.metric("kvloom_kv_leases_expired_total").await, 0.0);
}

#[tokio::test]
async fn a_failed_pull_recomputes() {
    let (prefill, decode, other) = (engine(&[]), engine(&[]), engine(&["--block-size", "32"]));
    let closed = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = closed.local_addr().unwrap().port();
    std::thread::spawn(move || closed.incoming().for_each(drop));
    let http_port = prefill.port();
    let changes = [("remote_port", json!(port)), ("remote_port", json!(http_port)), ("kvloom_lease", json!("guess"))];
    for (seed, (key, value)) in (0..).zip(changes) {
        let prompt = tokens(seed, 33);
        let reply = decode_leg(&decode, &prompt, with(offer(&prefill, &prompt).await, key, value)).await;
        assert_eq!(reply["choices"], prefill.reply(COMPLETIONS, &request(&prompt)).await["choices"]);
    }
    let prompt = tokens(9, 33);
    assert_eq!(cached_tokens(&decode_leg(&decode, &prompt, offer(&other, &prompt).await).await), 0);
    holds_nothing(&other).await;
    assert_eq!((decode.metric("kvloom_kv_pulls_failed_total").await, decode.metric(COMPUTED).await), (4.0, 132.0));
}

#[tokio::test]
async fn a_lease_ends_by_release_by_refusal_or_at_last_by_expiry() {
    let (prefill, prompt) = (engine(&[]), tokens(0, 20));
    let lease = offer(&prefill, &prompt).await["kvloom_lease"].take();
    assert!(prefill.metric("kvloom_kv_leases").await == 1.0 && prefill.metric("vllm:kv_cache_usage_perc").await > 0.0);
    let release = prefill.client.delete(format!("{}/kvloom/leases/{}", prefill.url, lease.as_str().unwrap()));
    assert_eq!(release.send().await.unwrap().status(), 204);
    holds_nothing(&prefill).await;

    let hasty = engine(&["--kv-lease-duration", "1", "--max-model-len", "24"]);
    let too_long = with(request(&tokens(0, 30)), "kv_transfer_params", offer(&prefill, &prompt).await);
    assert_eq!(hasty.post(COMPLETIONS, &too_long).await.status(), 400);
    holds_nothing(&prefill).await;
    assert_eq!(prefill.metric("kvloom_kv_leases_expired_total").await, 0.0);

    assert_ne!(offer(&hasty, &prompt).await["kvloom_lease"], lease);
    holds_nothing(&hasty).await;
    hasty.wait_for("kvloom_kv_leases_expired_total", |expired| expired == 1.0).await;
}

#[tokio::test]
async fn a_folder_carries_kv_across_a_restart_and_meets_a_threshold() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--kv-cache-dir", folder.path().to_str().unwrap()];
    let wary = with(request(&tokens(0, 50)), "cache_hit_threshold", json!(0.9));
    let first = engine(&flags);
    assert_eq!(first.reply(COMPLETIONS, &wary).await["choices"][0]["finish_reason"], "cache_threshold");
    assert_eq!(first.metric(COMPUTED).await, 0.0);
    let cold = first.reply(COMPLETIONS, &request(&tokens(0, 50))).await;
    drop(first);

    let second = engine(&flags);
    let warm = second.reply(COMPLETIONS, &wary).await;
    assert_eq!((&warm["choices"], cached_tokens(&warm), second.metric(COMPUTED).await), (&cold["choices"], 48, 2.0));
    let salted = second.reply(COMPLETIONS, &with(wary, "cache_salt", json!("other"))).await;
    assert_eq!(salted["choices"][0]["finish_reason"], "cache_threshold");

    // A file in the folder's place: nothing can be read or written.
    std::fs::remove_dir_all(folder.path()).unwrap();
    std::fs::write(folder.path(), "").unwrap();
    second.reply(COMPLETIONS, &request(&tokens(1, 20))).await;
    assert_eq!(second.metric("kvloom_kv_stores_failed_total").await, 1.0);
    std::fs::remove_file(folder.path()).unwrap();
}

#[tokio::test]
async fn spans_are_repaired_by_the_prefill_worker_alone_and_kept_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let flags = ["--kv-cache-dir", folder.path().to_str().unwrap()];
    let (prefill, decode) = (engine(&flags), engine(&[]));
    let spans = |body| with(with(body, "span_starts", json!([3, 23])), "cross_span_starts", json!([43]));
    let (prompt, params) = (tokens(0, 46), json!({"do_remote_decode": true, "remote_engine_id": null}));
    let mut leg = prefill.reply(COMPLETIONS, &spans(with(completion(&prompt, 1), "kv_transfer_params", params))).await;
    let offer = leg["kv_transfer_params"].take();
    let split = decode.reply(COMPLETIONS, &spans(with(request(&prompt), "kv_transfer_params", offer))).await;
    assert_eq!(split["usage"]["prompt_tokens_details"], json!({"cached_tokens": 0, "recomputed_tokens": 8}));
    assert_eq!(decode.metric(COMPUTED).await, 1.0);
    holds_nothing(&prefill).await;
    drop(prefill);

    let whole = engine(&flags).reply(COMPLETIONS, &spans(request(&prompt))).await;
    assert_eq!((&whole["choices"], cached_tokens(&whole)), (&split["choices"], 32));
}

/// A relay changes one byte of a real transfer, in either direction.
#[tokio::test]
async fn damaged_frames_harm_neither_side() {
    let (prefill, decode, prompt) = (engine(&[]), engine(&[]), tokens(0, 17));
    let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let answer = prefill.reply(COMPLETIONS, &request(&prompt)).await["choices"].take();
    for seed in 0..48 {
        let salted = |body| with(body, "cache_salt", json!(seed.to_string()));
        let params = json!({"do_remote_decode": true, "remote_engine_id": null});
        let mut leg =
            prefill.reply(COMPLETIONS, &salted(with(completion(&prompt, 1), "kv_transfer_params", params))).await;
        let offer = leg["kv_transfer_params"].take();
        let port = offer["remote_port"].as_u64().unwrap() as u16;
        let offer = with(offer, "remote_port", json!(relay.local_addr().unwrap().port()));
        let (body, mut rng) =
            (salted(with(request(&prompt), "kv_transfer_params", offer)), fastrand::Rng::with_seed(seed));
        let damage = async {
            let (mut puller, mut holder) = (relay.accept().await?.0, TcpStream::connect(("127.0.0.1", port)).await?);
            let ((from_puller, to_puller), (from_holder, to_holder)) = (puller.split(), holder.split());
            // Within the frames, and short of the block, whose bytes TCP's checksum guards.
            let place = |frames: usize, is_hit: bool| if is_hit { seed as usize / 2 * frames / 24 } else { usize::MAX };
            tokio::select! {
                ended = pipe(from_puller, to_holder, place(120, seed % 2 == 0), rng.u8(1..)) => ended,
                ended = pipe(from_holder, to_puller, place(40, seed % 2 == 1), rng.u8(1..)) => ended,
            }
        };
        let (reply, _) = tokio::join!(decode.reply(COMPLETIONS, &body), timeout(Duration::from_secs(1), damage));
        assert_eq!(reply["choices"], answer, "seed {seed}");
    }
    assert!(decode.metric("kvloom_kv_pulls_failed_total").await >= 24.0);
    holds_nothing(&decode).await;
}

async fn pipe(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, mut place: usize, flips: u8) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = from.read(&mut buffer).await? {
        buffer[..length].get_mut(place).into_iter().for_each(|byte| *byte ^= flips);
        place = place.wrapping_sub(length);
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
