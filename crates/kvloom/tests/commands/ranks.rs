//! Data-parallel ranks of real engines, placed by the engine and by the router.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, MODEL, Server, cached_tokens, completion, failure, kvloom, tokens};
use crate::transfer::holds_nothing;

const TWO: [&str; 2] = ["--data-parallel-size", "2"];
const TOKEN_AWARE: [&str; 2] = ["--conversation-affinity", "--token-aware-placement"];
const RANK: &str = "x-data-parallel-rank";
const NAME: &str = "x-conversation-id";

fn two_ranks(command: &[&str], flags: &[&str]) -> Server {
    Server::start(&[command, &TWO, flags].concat())
}

/// Long and short conversations alternate. Returns the prompt tokens that each rank ends up with.
async fn converse(server: &Server, seed: u64) -> [usize; 2] {
    let (mut homes, mut held) = (Vec::new(), [0; 2]);
    for turn in 0..2 {
        for (number, first) in [100, 17].into_iter().cycle().take(8).enumerate() {
            let (name, prompt) = (format!("{seed}-{number}"), tokens(seed + number as u64, first + 4 * turn));
            let (rank, cached) = server.on_rank(&[(NAME, &name)], &completion(&prompt, 1)).await;
            if turn == 0 {
                homes.push(rank);
            } else {
                assert_eq!((rank, cached), (homes[number], first as u64 / 16 * 16), "conversation {number}");
                held[rank] += prompt.len();
            }
        }
    }
    held
}

async fn refuses_bad_wishes(server: &Server) {
    for (header, value) in [(RANK, "2"), (RANK, "first"), (NAME, &"a".repeat(257))] {
        let response = server.post_with(COMPLETIONS, &[(header, value)], &completion(&[1], 1)).await;
        assert_eq!(response.status(), 400);
        assert!(response.text().await.unwrap().contains(header));
    }
}

#[tokio::test]
async fn token_aware_placement_evens_out_an_engines_ranks() {
    let engine = two_ranks(&["engine", MODEL], &TOKEN_AWARE);
    assert_eq!(converse(&engine, 0).await, [250, 250]);
    let page = engine.get("/metrics").await.text().await.unwrap();
    for rank in 0..2 {
        let series = format!("kvloom_pinned_tokens{{engine=\"{rank}\",model_name=\"{MODEL}\"}} 250");
        assert!(page.contains(&series), "{page}");
    }
    refuses_bad_wishes(&engine).await;

    // A router that tells the ranks apart has the last word, or its accounts would be wrong.
    let (router, body) = (two_ranks(&["route", &engine.url], &[]), completion(&[1], 1));
    for (server, served) in [(&engine, 0), (&router, 1)] {
        assert_eq!(server.on_rank(&[(NAME, "0-0"), (RANK, "1")], &body).await.0, served);
    }
}

#[tokio::test]
async fn a_router_places_conversations_on_the_ranks_behind_one_address() {
    let engine = two_ranks(&["engine", MODEL], &[]);
    let router = two_ranks(&["route", &engine.url], &TOKEN_AWARE);
    assert_eq!(converse(&router, 0).await, [250, 250]);
    assert_eq!(router.metric("kvloom_router_pinned_tokens").await, 500.0);
    assert_eq!(router.post(COMPLETIONS, &completion(&[1], 1)).await.headers()["x-kvloom-worker"], engine.url);
    refuses_bad_wishes(&router).await;
}

#[tokio::test]
async fn without_the_flag_conversations_take_turns() {
    let server = two_ranks(&["serve", MODEL], &["--conversation-affinity"]);
    assert_eq!(converse(&server, 0).await, [416, 84]);
    refuses_bad_wishes(&server).await;
}

#[tokio::test]
async fn unnamed_turns_stay_on_their_rank_and_unrelated_chats_spread() {
    let engine = Server::start(&["engine", MODEL, "--data-parallel-size", "4"]);
    let (mut chats, mut homes): ([Vec<Value>; 4], Vec<_>) = Default::default();
    for number in [0, 1, 2, 3, 2, 2, 0, 2, 2] {
        chats[number].push(json!({"role": "user", "content": format!("{} is my number. Is it?", 7 * number)}));
        homes.push(engine.on_rank(&[], &json!({"messages": chats[number], "max_tokens": 1})).await.0);
        chats[number].push(json!({"role": "assistant", "content": "Yes."}));
    }
    assert_eq!(homes, [0, 1, 2, 3, 2, 2, 0, 2, 2]);
}

#[tokio::test]
async fn transfers_the_disk_and_spans_work_on_any_rank() {
    let folder = tempfile::tempdir().unwrap();
    let engine = two_ranks(&["engine", MODEL], &["--kv-cache-dir", folder.path().to_str().unwrap()]);
    let body = completion(&tokens(0, 40), 1);
    assert_eq!(engine.on_rank(&[(RANK, "1")], &body).await, (1, 0));
    assert_eq!(engine.on_rank(&[(RANK, "0")], &body).await, (0, 32));
    assert_eq!(engine.metric("kvloom_kv_blocks_loaded_total").await, 2.0);

    let engine = two_ranks(&["engine", MODEL], &[]);
    let mut leg = body.clone();
    leg["kv_transfer_params"] = json!({"do_remote_decode": true, "remote_engine_id": null});
    let mut prefilled: Value = engine.post_with(COMPLETIONS, &[(RANK, "1")], &leg).await.json().await.unwrap();
    leg["kv_transfer_params"] = prefilled["kv_transfer_params"].take();
    assert_eq!(engine.on_rank(&[(RANK, "0")], &leg).await, (0, 0));
    assert_eq!(engine.metric("kvloom_kv_blocks_pulled_total").await, 2.0);

    let document = tokens(1, 32);
    engine.reply(kvloom_api::Warm::PATH, &json!({"spans": [document]})).await;
    let mut body = completion(&[tokens(2, 3), document, tokens(3, 3)].concat(), 1);
    (body["span_starts"], body["cross_span_starts"]) = (json!([3]), json!([35]));
    body["kv_reuse"] = json!({"policy": "none"});
    for rank in ["0", "1"] {
        let reply = engine.post_with(COMPLETIONS, &[(RANK, rank)], &body).await.json().await.unwrap();
        assert_eq!(cached_tokens(&reply), 32);
    }
    holds_nothing(&engine).await;
}

#[test]
fn token_aware_placement_needs_affinity() {
    for command in [["engine", MODEL], ["serve", MODEL], ["route", "http://127.0.0.1:1"]] {
        let command = [&command[..], &["--port", "0"]].concat();
        let by_flag = kvloom(&command).arg("--token-aware-placement").output();
        for output in [by_flag, kvloom(&command).env("TLLM_ADP_TOKEN_AWARE_PLACEMENT", "1").output()] {
            assert!(failure(output.unwrap()).contains("add --conversation-affinity"));
        }
    }
}
