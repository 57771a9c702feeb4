//! How a router comes by a request's token ids.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use kvloom_api::ApiType;
use kvloom_fleet::events::Tokenizer;
use kvloom_net::Upstream;

/// Sends each body in turn, to a worker that gives `replies` on their paths and 404 on others. Returns the tokens of
/// each, and the paths that were asked.
async fn ask(replies: &[(&str, u16, &str)], bodies: &[(ApiType, &'static str)]) -> (Vec<Option<u64>>, Vec<String>) {
    let replies: Vec<_> =
        replies.iter().map(|&(path, status, body)| (path.to_owned(), status, body.to_owned())).collect();
    let asked = Arc::<Mutex<Vec<String>>>::default();
    let log = asked.clone();
    let answer = async move |request: Request| {
        log.lock().unwrap().push(request.uri().path().into());
        let reply = replies.iter().find(|reply| reply.0 == request.uri().path()).cloned();
        reply.map_or((StatusCode::NOT_FOUND, String::new()), |(_, status, body)| (status.try_into().unwrap(), body))
    };
    let worker = Upstream::in_process(0, axum::Router::new().fallback(answer));
    let (tokenizer, mut counts) = (Tokenizer::default(), Vec::new());
    for &(api, body) in bodies {
        let prompt = tokenizer.tokens(&worker, &[], api, &HeaderMap::new(), &Bytes::from(body)).await;
        counts.push(prompt.map(|prompt| prompt.tokens()));
    }
    (counts, asked.lock().unwrap().clone())
}

const RENDER: &str = "/v1/chat/completions/render";
const CHATS: [(ApiType, &str); 2] = [(ApiType::Chat, r#"{"messages": [1]}"#), (ApiType::Chat, r#"{"messages": [2]}"#)];

#[tokio::test]
async fn ids_in_a_request_need_no_worker() {
    let bodies = [(ApiType::Completions, r#"{"prompt": [1, 2]}"#), (ApiType::Generate, r#"{"token_ids": [1, 2, 3]}"#)];
    assert_eq!(ask(&[], &bodies).await, (vec![Some(2), Some(3)], vec![]));
}

#[tokio::test]
async fn a_repeated_body_is_rendered_once() {
    let replies = [(RENDER, 200, r#"{"token_ids": [1, 2], "features": null}"#)];
    assert_eq!(ask(&replies, &[CHATS[0]; 2]).await, (vec![Some(2); 2], vec![RENDER.into()]));
}

#[tokio::test]
async fn a_worker_that_cannot_render_tokenizes() {
    for status in [403, 404] {
        let replies = [(RENDER, status, ""), ("/tokenize", 200, r#"{"count": 1, "tokens": [7]}"#)];
        let expected = [RENDER, "/tokenize", "/tokenize"].map(String::from);
        assert_eq!(ask(&replies, &CHATS).await, (vec![Some(1); 2], expected.into()));
    }
}

#[tokio::test]
async fn only_a_workers_fault_stops_the_asking() {
    for (status, reply, asked) in
        [(500, "", 1), (400, "{}", 2), (200, "[garbled", 2), (200, r#"{"token_ids": [1], "features": {}}"#, 2)]
    {
        assert_eq!(ask(&[(RENDER, status, reply)], &CHATS).await, (vec![None; 2], vec![RENDER.into(); asked]));
    }
}
