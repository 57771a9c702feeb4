//! A chat answer that is asked for in pieces.

use kvloom_api::ApiType::{Chat, Completions};
use kvloom_disagg::Config;
use serde_json::{Value, json};

use crate::rig::*;

async fn in_fours() -> Rig {
    Rig::new(Face::Sidecar, Config { decode_chunk: 4.try_into().ok(), ..Config::default() }).await
}

fn piece(text: &str, prompt: u64, tokens: u64, finish: &str) -> Value {
    json!({"id": "c1", "choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens,
            "prompt_tokens_details": {"cached_tokens": 0}}})
}

fn continuation(text: &str, limit: u64) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}],
        "max_tokens": limit, "max_completion_tokens": limit, "stream": false,
        "continue_final_message": true, "add_generation_prompt": false})
}

async fn events(reply: Reply) -> Vec<Value> {
    let (_, text) = reply.text().await;
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

#[tokio::test]
async fn pieces_extend_one_message_until_the_budget_is_spent() {
    let mut rig = in_fours().await;
    let reply = rig.send(Chat, chat(json!({"max_tokens": 99, "max_completion_tokens": 10})));
    let first = rig.prefilled(offer()).await;
    assert_eq!(
        first.json(),
        merged(chat(json!({"max_tokens": 4, "max_completion_tokens": 4, "stream": false})), offer())
    );
    first.answer(piece("one", 7, 4, "length"));
    for (so_far, limit, text) in [("one", 4, " two"), ("one two", 2, " three")] {
        let next = rig.decode.next().await;
        assert_eq!(next.json(), continuation(so_far, limit));
        next.answer(piece(text, 50, limit, "length"));
    }
    assert_eq!(reply.json().await, piece("one two three", 7, 10, "length"));
}

#[tokio::test]
async fn a_stream_has_one_finish_reason_one_usage_and_whole_characters() {
    let mut rig = in_fours().await;
    let reply =
        post(rig.proxy, Chat.path(), &[], chat(json!({"stream": true, "stream_options": {"include_usage": true}})));
    rig.decode.next().await.answer(piece("one \u{fffd}", 7, 4, "length"));
    let next = rig.decode.next().await;
    assert_eq!(next.json(), continuation("one ", 4));
    next.answer(piece("한", 50, 3, "stop"));

    let event = |choices| json!({"object": "chat.completion.chunk", "id": "c1", "choices": choices});
    let delta = |text, finish: Option<&str>| {
        event(json!([{"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}]))
    };
    let usage = merged(event(json!([])), json!({"usage": piece("", 7, 7, "")["usage"]}));
    assert_eq!(events(reply).await, [delta("one ", None), delta("한", Some("stop")), usage]);
}

#[tokio::test]
async fn what_pieces_would_change_is_sent_whole() {
    let mut rig = in_fours().await;
    let fields = [
        json!({"max_tokens": 4}),
        json!({"tools": [{}]}),
        json!({"n": 2}),
        json!({"echo": true}),
        json!({"min_tokens": 5}),
    ];
    for (api, fields) in fields.map(|fields| (Chat, fields)).into_iter().chain([(Completions, json!({}))]) {
        let _reply = post(rig.proxy, api.path(), &[], body(api, fields.clone()));
        assert_eq!(rig.decode.next().await.json(), body(api, fields));
    }
}

#[tokio::test]
async fn a_failed_piece_is_the_answer_or_its_last_event() {
    let mut rig = in_fours().await;
    let reply = post(rig.proxy, Chat.path(), &[], chat(json!({})));
    rig.decode.next().await.respond("not JSON");
    assert_eq!(reply.error().await, (500, "InternalServerError".into()));

    for stream in [false, true] {
        let reply = post(rig.proxy, Chat.path(), &[], chat(json!({"stream": stream})));
        rig.decode.next().await.answer(piece("one", 7, 4, "length"));
        rig.decode.next().await.refuse(503);
        if stream {
            assert_eq!(events(reply).await[1]["error"]["message"], "the worker's own words");
        } else {
            assert_eq!(reply.text().await, (503, "the worker's own words".into()));
        }
    }
}
