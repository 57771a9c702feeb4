//! An engine's side of a handover. The test is the router.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::identity::with_spans;
use super::{DENSE, engine};
use crate::hybrids::{FAMILIES, model, scored, start, text};
use crate::precise::until;
use crate::support::{CHAT, COMPLETIONS, Server, cached_tokens, completion};
use crate::transfer::{self, COMPUTED, holds_nothing, with};

const LABEL: &str = "x-kvloom-prefix";
const DRAINING: &str = "x-kvloom-draining";
const PULLS: &str = "/kvloom/kv/pulls";
const DONE: &str = "/kvloom/kv/done";

/// Returns the prompt followed by its reply.
async fn turn(engine: &Server, label: &str, prompt: &[u32]) -> Vec<u32> {
    let body = with(completion(prompt, 40), "return_token_ids", json!(true));
    let mut reply: Value = engine.post_with(COMPLETIONS, &[(LABEL, label)], &body).await.json().await.unwrap();
    [prompt, &serde_json::from_value::<Vec<u32>>(reply["choices"][0]["token_ids"].take()).unwrap()].concat()
}

async fn offers(source: &Server, tokens: usize, popular: bool) -> Vec<Value> {
    let mut reply = source.reply("/kvloom/kv/offers", &json!({"tokens": tokens, "popular": popular})).await;
    serde_json::from_value(reply["offers"].take()).unwrap()
}

fn labels(offers: &[Value]) -> Value {
    offers.iter().map(|offer| offer["label"].clone()).collect()
}

fn order(source: &Server, offer: &Value) -> Value {
    json!({"source": source.url, "grant": offer["grant"], "label": offer["label"]})
}

/// Has `heir` pull all that `source` offers, and returns the offers.
async fn hand_over(source: &Server, heir: &Server, popular: bool) -> Vec<Value> {
    let offers = offers(source, 100_000, popular).await;
    for offer in &offers {
        assert!(heir.reply(PULLS, &order(source, offer)).await["tokens"].as_u64() >= offer["tokens"].as_u64());
    }
    offers
}

async fn exits(engine: &mut Server) {
    for _ in 0..12_000 {
        if let Some(status) = engine.child.try_wait().unwrap() {
            return assert!(status.success());
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the engine is still running");
}

async fn terminate(engine: &Server) {
    engine.signal("TERM");
    while !engine.get("/health").await.error_for_status().unwrap().headers().contains_key(DRAINING) {}
}

#[tokio::test]
async fn a_conversation_goes_on_after_two_moves_however_its_reply_comes_back() {
    for family in FAMILIES.into_iter().chain([DENSE]) {
        let model = model(family);
        let (first, second, third, alone) = (engine(&model), engine(&model), engine(&model), engine(&model));
        let prompt = [turn(&first, "older", &text(0, 200)).await, text(1, 50)].concat();
        let history = turn(&first, "latest", &prompt).await;
        for (source, heir) in [(&first, &second), (&second, &third)] {
            assert_eq!(labels(&hand_over(source, heir, false).await), json!(["latest"]), "{family}");
            assert!(offers(source, 100_000, false).await.is_empty(), "{family}");
            holds_nothing(source).await;
        }
        assert_eq!(second.metric(COMPUTED).await, 0.0);
        for (known, lost) in [(&prompt, 32), (&history, 16)] {
            let body = scored(&[known.clone(), text(2, 30)].concat());
            let reply = third.reply(COMPLETIONS, &body).await;
            assert_eq!(reply["choices"], alone.reply(COMPLETIONS, &body).await["choices"], "{family}");
            assert!(cached_tokens(&reply) as usize + lost >= known.len(), "{family}: {}", reply["usage"]);
        }
    }
}

#[tokio::test]
async fn a_conversations_spans_move_with_it() {
    let (model, first, second) = (model(DENSE), text(1, 90), text(2, 75));
    let (source, heir) = (engine(&model), engine(&model));
    source.post_with(COMPLETIONS, &[(LABEL, "a")], &with_spans(&text(3, 20), [&first, &second])).await;
    assert_eq!(hand_over(&source, &heir, false).await[0]["tokens"], 208);
    let body = with_spans(&text(4, 37), [&second, &first]);
    let (moved, stayed) = (heir.reply(COMPLETIONS, &body).await, source.reply(COMPLETIONS, &body).await);
    assert_eq!((&moved["choices"], &moved["usage"]), (&stayed["choices"], &stayed["usage"]));
}

#[tokio::test]
async fn a_reply_that_the_template_rewrites_is_known_to_the_heir() {
    let folder = tempfile::tempdir().unwrap();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}\
        {% if add_generation_prompt %}The assistant answers at length, thus:{% endif %}";
    let path = folder.path().join("template.jinja");
    std::fs::write(&path, template).unwrap();
    let [source, heir] = [(); 2].map(|()| transfer::engine(&["--chat-template", path.to_str().unwrap()]));
    let mut messages = vec![json!({"role": "user", "content": crate::split::STORY})];
    let body = json!({"messages": messages, "max_tokens": 60, "temperature": 0, "ignore_eos": true});
    let reply: Value = source.post_with(CHAT, &[(LABEL, "a")], &body).await.json().await.unwrap();
    source.wait_for("kvloom_tokens_computed_ahead_total", |tokens| tokens > 0.0).await;
    assert_eq!(labels(&hand_over(&source, &heir, false).await), json!(["a"]));
    heir.wait_for("kvloom_prompts_expected", |prompts| prompts == 0.0).await;

    messages.extend([reply["choices"][0]["message"].clone(), json!({"role": "user", "content": "Why?"})]);
    let next = json!({"messages": messages, "max_tokens": 1});
    heir.post_with(CHAT, &[(LABEL, "b")], &next).await;
    assert!(heir.metric(COMPUTED).await <= 40.0, "{}", heir.metric(COMPUTED).await);
    assert_eq!(labels(&offers(&heir, 100_000, false).await), json!(["b"]));
}

#[tokio::test]
async fn shared_prefixes_come_first_and_then_the_conversations_that_are_worth_most() {
    let (model, system) = (model(DENSE), text(0, 100));
    let (source, new) = (engine(&model), engine(&model));
    for (label, seed, length) in [("short", 1, 40), ("long", 2, 400)] {
        turn(&source, label, &[system.clone(), text(seed, length)].concat()).await;
    }
    let opening = turn(&source, "opening", &text(3, 100)).await;
    turn(&source, "returned", &[opening, text(4, 10)].concat()).await;
    source.reply(COMPLETIONS, &scored(&text(5, 600))).await;

    for (from, to) in [(&source, &new), (&source, &new), (&new, &source)] {
        let popular = hand_over(from, to, true).await;
        assert_eq!(
            Vec::from_iter(popular.iter().map(|offer| (&offer["tokens"], &offer["shared"]))),
            [(&json!(96), &json!(true))]
        );
    }
    assert_eq!(cached_tokens(&new.reply(COMPLETIONS, &scored(&[system, text(6, 20)].concat())).await), 96);
    for expected in [json!([null]), json!(["long"]), json!(["returned"]), json!(["short"]), json!([])] {
        assert_eq!(labels(&offers(&source, 1, false).await), expected);
    }
}

#[tokio::test]
async fn what_has_been_evicted_is_not_offered_and_a_lost_offer_is_an_error() {
    let model = model(DENSE);
    let (source, heir) = (start("engine", &model, &["--kv-cache-memory=64KiB"]), engine(&model));
    turn(&source, "0", &text(0, 60)).await;
    let lost = offers(&source, 1, false).await.remove(0);
    for seed in 1..12 {
        turn(&source, &seed.to_string(), &text(seed, 60)).await;
    }
    let left = hand_over(&source, &heir, false).await;
    assert!((1..6).contains(&left.len()) && left[0]["label"] == "11", "{}", labels(&left));
    assert_eq!(heir.post(PULLS, &order(&source, &lost)).await.status(), 502);
    let gone = order(&source, &with(lost, "grant", with(left[0]["grant"].clone(), "kvloom_ticket", json!("guess"))));
    assert_eq!(heir.post(PULLS, &gone).await.status(), 502);
    assert_eq!(heir.post(PULLS, &with(gone, "label", json!("a".repeat(1025)))).await.status(), 400);
    holds_nothing(&heir).await;
}

#[tokio::test]
async fn only_the_latest_conversations_are_remembered() {
    let (model, system) = (model(DENSE), text(0, 100));
    let source = start("engine", &model, &["--kv-cache-memory=64KiB"]);
    for seed in 1..=40 {
        turn(&source, &seed.to_string(), &[system.clone(), text(seed, 20)].concat()).await;
    }
    // Their shared start stays cached, so each one that is remembered is offered.
    let offers = offers(&source, 100_000, false).await;
    let remembered = Vec::from_iter(offers.iter().filter_map(|offer| offer["label"].as_str()?.parse::<usize>().ok()));
    assert!((16..=30).contains(&remembered.len()), "{remembered:?}");
    assert_eq!(remembered.iter().min(), Some(&(41 - remembered.len())));
}

#[tokio::test]
async fn each_rank_offers_and_takes_its_own() {
    let model = model(DENSE);
    let (engine, body) = (start("engine", &model, &["--data-parallel-size=2"]), scored(&text(0, 100)));
    let on = async |rank, path, body: &Value| {
        engine.post_with(path, &[("x-kvloom-rank", rank), (LABEL, "a")], body).await.json::<Value>().await.unwrap()
    };
    on("1", COMPLETIONS, &body).await;
    assert_eq!(on("0", "/kvloom/kv/offers", &json!({"tokens": 1})).await, json!({"offers": [], "running": 0}));
    let offer = on("1", "/kvloom/kv/offers", &json!({"tokens": 1})).await["offers"][0].take();
    assert_eq!(on("0", PULLS, &order(&engine, &offer)).await["tokens"], 112);
    assert_eq!(cached_tokens(&on("0", COMPLETIONS, &body).await), 96);
}

#[tokio::test]
async fn after_sigterm_an_engine_serves_and_offers_until_it_is_done_and_idle() {
    let (mut source, heir) = (transfer::engine(&["--shutdown-timeout=3600"]), transfer::engine(&[]));
    source.reply(DONE, &json!({})).await;
    let endless = with(completion(&text(0, 40), 7000), "stream", json!(true));
    let mut stream = source.post_with(COMPLETIONS, &[(LABEL, "stream")], &endless).await;
    stream.chunk().await.unwrap();
    terminate(&source).await;

    let late = source.post_with(COMPLETIONS, &[(LABEL, "late")], &completion(&text(1, 40), 2)).await;
    assert!(late.status() == 200 && late.headers()[DRAINING] == "1");
    let offered = hand_over(&source, &heir, false).await;
    assert_eq!(labels(&offered), json!(["late"]));
    assert_eq!(source.post(PULLS, &order(&source, &offered[0])).await.status(), 503);
    assert_eq!(source.reply("/kvloom/kv/offers", &json!({"tokens": 1})).await, json!({"offers": [], "running": 1}));

    drop(stream);
    let mut last = Vec::new();
    while last.is_empty() {
        last = hand_over(&source, &heir, false).await;
    }
    assert_eq!(labels(&last), json!(["stream"]));
    source.reply(DONE, &json!({})).await;
    // Asking for offers would keep it alive, had it not been told that the handover is done.
    let ask =
        async || source.client.post(format!("{}/kvloom/kv/offers", source.url)).body(r#"{"tokens":1}"#).send().await;
    let closed = async { while ask().await.is_ok() {} };
    tokio::time::timeout(Duration::from_secs(120), closed).await.unwrap();
    exits(&mut source).await;
}

#[tokio::test]
async fn an_engine_also_stops_when_no_router_comes_or_at_its_timeout() {
    let model = model(DENSE);
    let [mut unlabelled, mut forsaken] = [(); 2].map(|()| start("engine", &model, &["--shutdown-timeout=3600"]));
    unlabelled.reply(COMPLETIONS, &scored(&text(0, 40))).await;
    unlabelled.signal("TERM");
    exits(&mut unlabelled).await;
    assert!(!unlabelled.log.take().unwrap().join().unwrap().contains("handed over"));

    turn(&forsaken, "a", &text(0, 40)).await;
    terminate(&forsaken).await;
    exits(&mut forsaken).await;
    assert!(forsaken.log.take().unwrap().join().unwrap().contains("handed over"));

    let mut busy = transfer::engine(&["--shutdown-timeout=1"]);
    let endless = with(completion(&text(0, 40), 7000), "stream", json!(true));
    let stream = busy.post_with(COMPLETIONS, &[(LABEL, "a")], &endless).await;
    busy.signal("TERM");
    exits(&mut busy).await;
    assert!(stream.bytes().await.is_err());
}

#[tokio::test]
async fn a_busy_engine_that_no_router_asks_closes_its_port_and_finishes_its_requests() {
    let engine = transfer::engine(&["--shutdown-timeout=3600"]);
    let endless = with(completion(&text(0, 40), 7000), "stream", json!(true));
    let mut stream = engine.post_with(COMPLETIONS, &[(LABEL, "a")], &endless).await;
    terminate(&engine).await;
    until("the port is closed", async || TcpStream::connect(("127.0.0.1", engine.port())).await.is_err()).await;
    let mut text = String::new();
    for _ in 0..20 {
        text += &String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap());
    }
    assert!(!text.contains("[DONE]"), "{text}");
}
