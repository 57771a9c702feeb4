use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, FILES, MODEL, Server, cached_tokens, completion, tokens};

const COMPUTED: &str = "kvloom_prefill_tokens_computed_total";

#[tokio::test]
async fn a_burst_computes_its_shared_prefix_once() {
    let server = Server::start(&["serve", MODEL, "--max-num-batched-tokens", "100"]);
    let shared = tokens(0, 1600);
    let bodies: Vec<_> = (1..=8).map(|own| completion(&[&shared[..], &tokens(own, 11)].concat(), 2)).collect();
    let replies = join_all(bodies.iter().map(|body| server.reply(COMPLETIONS, body))).await;
    assert_eq!(8 * 1611 - replies.iter().map(cached_tokens).sum::<u64>(), 1688);
    assert_eq!(server.metric(COMPUTED).await, 1688.0);
}

#[tokio::test]
async fn a_hang_up_stops_a_prefill_and_leaves_its_blocks_cached() {
    let engine = Server::start(&["engine", MODEL, "--max-num-batched-tokens", "64"]);
    let router = Server::start(&["route", &engine.url]);
    let prompt = tokens(0, 4000);
    let body = completion(&prompt, 1);
    tokio::select! {
        _ = router.post(COMPLETIONS, &body) => panic!("the prefill ended before the hang-up"),
        () = engine.wait_for(COMPUTED, |tokens| tokens >= 128.0) => {}
    }
    engine.wait_for("vllm:num_requests_running", |running| running == 0.0).await;
    router.wait_for("kvloom_router_requests_in_flight", |requests| requests == 0.0).await;
    let computed = engine.metric(COMPUTED).await as usize;
    assert!(computed < 4000);
    let again = router.reply(COMPLETIONS, &completion(&prompt[..computed + 20], 1)).await;
    assert_eq!(cached_tokens(&again), computed as u64);
}

#[tokio::test]
async fn turns_return_to_their_worker_and_conversations_spread() {
    let server = Server::start(&["serve", MODEL, "--workers", "2"]);
    let topics = ["Tell me about looms.", "Why is the sky blue?", "Name three rivers.", "How do bees fly?"];
    let mut conversations = topics.map(|topic| (vec![json!({"role": "user", "content": topic})], Vec::new()));
    for turn in 0..3 {
        for (messages, workers) in conversations.iter_mut().rev() {
            let response = server.post(CHAT, &json!({"messages": messages, "max_tokens": 4, "temperature": 0})).await;
            workers.push(response.headers()["x-kvloom-worker"].to_str().unwrap().to_owned());
            let reply: Value = response.json().await.unwrap();
            assert!(turn == 0 || cached_tokens(&reply) >= 32, "{reply}");
            messages.extend([reply["choices"][0]["message"].clone(), json!({"role": "user", "content": "Go on."})]);
        }
    }
    assert!(conversations.iter().all(|(_, workers)| workers.iter().all(|worker| *worker == workers[0])));
    assert_eq!(conversations.iter().filter(|(_, workers)| workers[0] == "worker-0").count(), 2);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn workers_share_one_copy_of_the_weights() {
    let server = Server::start(&["serve", MODEL, "--workers", "3", "--policy", "round-robin"]);
    for seed in 0..3 {
        server.reply(COMPLETIONS, &completion(&tokens(seed, 100), 2)).await;
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).unwrap();
    let (weights, kv) = (FILES.weights[0].metadata().unwrap().len(), 3 * 112 * 23_040);
    assert!(peak.parse::<u64>().unwrap() << 10 < weights + kv + (200 << 20), "{peak} KiB");
}

#[tokio::test]
async fn a_workers_refusal_reaches_the_client_through_the_router() {
    let server = Server::start(&["serve", MODEL, "--max-model-len", "64", "--served-model-name", "small"]);
    for (body, status, cause) in [
        (json!({"model": "large", "prompt": "a"}), 404, "`large` does not exist"),
        (completion(&tokens(0, 64), 1), 400, "maximum context length is 64"),
        (completion(&[49_152], 1), 400, "49152"),
        (json!({"prompt": "a", "top_p": 2}), 400, "top_p"),
        (json!([]), 400, "JSON object"),
    ] {
        let response = server.post(COMPLETIONS, &body).await;
        assert_eq!(response.status(), status, "{body}");
        let error = &response.json::<Value>().await.unwrap()["error"];
        assert!(error["code"] == status && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(server.get("/health").await.status(), 200);
    assert_eq!(server.get("/v1/models").await.json::<Value>().await.unwrap()["data"][0]["id"], "small");
}
