use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::post;
use futures_util::{StreamExt, stream};
use kvloom_bench::Client;
use kvloom_bench::load::{self, Api, Sender};
use kvloom_bench::workload::{AgentOptions, Kind, Synthetic};
use serde_json::Value;

use crate::agents::{replay, session, step};
use crate::*;

const REPLY: &str = r#"data: {"choices":[{"delta":{"role":"assistant"}}]}

data: {"choices":[{"delta":{"content":"a"}}]}

data: {"choices":[],"usage":{"prompt_tokens":10,"completion_tokens":3,"prompt_tokens_details":{"cached_tokens":4}}}

data: [DONE]

"#;

/// A server that answers its nth request as told, with the bodies that it is sent.
async fn server(answer: fn(usize) -> (StatusCode, &'static str)) -> (Sender, Arc<Mutex<Vec<Value>>>) {
    let (listener, bodies) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (client, seen) =
        (Client::new(format!("http://{}", listener.local_addr().unwrap()), None).unwrap(), bodies.clone());
    let handler = async move |Json(body): Json<Value>| {
        let mut seen = seen.lock().unwrap();
        seen.push(body);
        answer(seen.len() - 1)
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(post(handler))).into_future());
    let (api, timeout) = (Api::Chat { spans: true }, Duration::from_secs(60));
    (Sender { client, model: "m".into(), api, ignore_eos: true, timeout }, bodies)
}

fn workload(kind: Kind) -> Workload {
    Synthetic { kind, requests: 4, think_time: 0.0, ..Synthetic::default() }
        .generate(0)
        .unwrap()
        .in_closed_loop(Some(1))
}

#[tokio::test]
async fn usage_is_summed_and_failures_are_counted_by_cause() {
    let (sender, _) = server(|number| match number {
        0 => (StatusCode::TOO_MANY_REQUESTS, r#"{"error":{"message":"busy"}}"#),
        1 => (StatusCode::OK, &REPLY[..100]),
        _ => (StatusCode::OK, REPLY),
    })
    .await;
    let run = load::run(&sender, &workload(Kind::SharedPrefix), None).await.unwrap().summary(TARGETS);
    assert_eq!((run.requests, run.errors, run.output_tokens, run.hit_rate), (4, 2, 6, Some(0.4)));
    let causes: Vec<_> = run.error_causes.keys().collect();
    assert_eq!(causes, ["the reply was cut off", "the server answered 429 Too Many Requests: busy"]);
}

#[tokio::test]
async fn turns_extend_their_conversation_and_only_a_seed_repeats_the_text() {
    let (sender, bodies) = server(|_| (StatusCode::OK, REPLY)).await;
    for seed in [Some(1), Some(1), None] {
        load::run(&sender, &workload(Kind::MultiTurn), seed).await.unwrap();
    }
    load::run(&sender, &workload(Kind::Rag), None).await.unwrap();
    let bodies = bodies.lock().unwrap();
    let messages = |number: usize| bodies[number]["messages"].as_array().unwrap();
    assert!(messages(3).len() == 8 && messages(3).starts_with(messages(2)));
    assert!(messages(3) == messages(7) && messages(3) != messages(11));
    let spans: Vec<_> = messages(12)[0]["content"].as_array().unwrap().iter().map(|part| &part["span"]).collect();
    assert_eq!(spans, [true, true, true, false]);
}

#[tokio::test]
async fn an_agent_adds_messages_to_its_session_and_then_starts_one_in_new_text() {
    let (sender, bodies) = server(|_| (StatusCode::OK, REPLY)).await;
    let options = AgentOptions { warmup: 0.0, duration: 2.0, ..AgentOptions::default() };
    let workload = replay(&session([step(0..2, 5, 0.02), step(0..5, 7, 0.02)]), options).unwrap();
    let run = load::run(&sender, &workload, None).await.unwrap().summary(TARGETS);
    assert_eq!((run.errors, run.agents_unserved, run.steps_per_minute), (0, Some(0), Some(30.0 * run.requests as f64)));
    let bodies = bodies.lock().unwrap();
    let first = bodies.iter().position(|body| body["max_tokens"] == 5).unwrap();
    let messages = |number: usize| bodies[first + number]["messages"].as_array().unwrap();
    assert_eq!(Vec::from_iter(messages(1).iter().map(|message| &message["role"])), ["user", "assistant", "user"]);
    assert!(messages(1).starts_with(messages(0)) && messages(2).len() == 1 && messages(2) != messages(0));
}

#[tokio::test]
async fn an_agent_that_is_refused_keeps_waiting() {
    let (sender, _) =
        server(|number| (if number == 0 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, REPLY)).await;
    let options = AgentOptions { agents: Some(2), warmup: 0.0, duration: 2.0, ..AgentOptions::default() };
    let workload = replay(&session([step(0..2, 5, 0.5)]), options).unwrap();
    let run = load::run(&sender, &workload, None).await.unwrap().summary(TARGETS);
    assert_eq!((run.errors, run.agents_unserved, run.ttft_max_s), (0, Some(1), Some(1.5)));
}

/// The first token of one request to a server that sends `opening`, then a token once `pause` has passed.
async fn first_token_after(opening: Vec<String>, pause: Duration) -> Duration {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(format!("http://{}", listener.local_addr().unwrap()), None).unwrap();
    let handler = async move || {
        let rest = stream::once(tokio::time::sleep(pause)).map(|()| REPLY.to_owned());
        Body::from_stream(stream::iter(opening).chain(rest).map(Ok::<_, Infallible>))
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(post(handler))).into_future());
    let (began, mut chunks) = (Instant::now(), client.stream("/", &Value::Null).await.unwrap());
    while !chunks.next().await.unwrap().unwrap().has_output {}
    began.elapsed()
}

#[tokio::test]
async fn what_opens_a_stream_is_no_token() {
    let opening = [
        ": ping",
        "data:",
        r#"data: {"choices":[]}"#,
        r#"data: {"choices":[{"delta":{"role":"assistant","content":""}}]}"#,
        r#"data: {"choices":[{"delta":{}}]}"#,
    ];
    let pause = Duration::from_millis(200);
    assert!(first_token_after(opening.map(|event| format!("{event}\n\n")).into(), pause).await >= pause);
}

#[tokio::test]
async fn a_long_event_is_read_in_linear_time() {
    // In pieces so small that searching or copying what came before at each would take many minutes.
    let filler = std::iter::repeat_n("a".repeat(1 << 10), 32 << 10);
    let event = [r#"data: {"id":""#.to_owned()].into_iter().chain(filler).chain(["\"}\n\n".to_owned()]);
    assert!(first_token_after(event.collect(), Duration::ZERO).await < Duration::from_secs(60));
}
