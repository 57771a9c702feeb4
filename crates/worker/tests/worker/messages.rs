use serde_json::json;

use crate::{ANSWER, CONTEXT, MESSAGES, QUESTION, SHARED, json_of, types};

#[tokio::test]
async fn a_stream_builds_up_the_whole_message() {
    let fields = json!({"max_tokens": 12, "return_token_ids": true});
    let (reply, events) = (SHARED.reply(MESSAGES, fields.clone()).await, SHARED.events(MESSAGES, fields).await);
    assert_eq!(
        json!([reply["content"], reply["stop_reason"]]),
        json!([[{"type": "text", "text": ANSWER}], "end_turn"])
    );

    let expected =
        "message_start content_block_start content_block_delta content_block_stop message_delta message_stop";
    assert_eq!(types(&events).join(" "), expected);
    assert_eq!(events.iter().filter_map(|event| event["delta"]["text"].as_str()).collect::<String>(), ANSWER);
    let ending = &events[events.len() - 2];
    assert_eq!(ending["delta"], json!({"stop_reason": "end_turn", "stop_sequence": null}));
    assert_eq!((&ending["token_ids"], &reply["token_ids"][0]), (&reply["token_ids"], &json!(504)));
    for (usage, output_tokens) in [(&events[0]["message"]["usage"], 0), (&ending["usage"], 8)] {
        let counts = json!([usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]]);
        assert_eq!(counts, json!([5, 32, output_tokens]));
    }
}

#[tokio::test]
async fn a_message_says_why_it_stopped() {
    let messages = json!([{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "The capital of"}]);
    for (fields, expected) in [
        (json!({"max_tokens": 1}), json!(["The", "max_tokens", null])),
        (json!({"stop_sequences": ["al o"]}), json!(["The capit", "stop_sequence", "al o"])),
        (json!({"messages": messages, "max_tokens": 9}), json!([" France is Paris.", "end_turn", null])),
    ] {
        let reply = SHARED.reply(MESSAGES, fields).await;
        assert_eq!(json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]]), expected);
    }
}

#[tokio::test]
async fn errors_have_anthropics_envelope_and_types() {
    let long = json!([{"role": "user", "content": "a ".repeat(CONTEXT)}]);
    for (path, fields, status, kind, words) in [
        (MESSAGES, json!({"model": "nope"}), 404, "not_found_error", "nope"),
        (MESSAGES, json!({"messages": long, "stream": true}), 400, "invalid_request_error", "prompt is too long: 5"),
        (MESSAGES, json!({"messages": null}), 400, "invalid_request_error", "body.messages"),
        ("/v1/messages/count_tokens", json!({"model": "nope"}), 404, "not_found_error", "nope"),
        ("/v1/messages/batches", json!({}), 404, "not_found_error", "no route"),
    ] {
        let response = SHARED.post(path, fields).await;
        assert_eq!(response.status(), status);
        let body = json_of(response).await;
        assert_eq!(json!([body["type"], body["error"]["type"]]), json!(["error", kind]));
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "{body}");
    }
}

#[tokio::test]
async fn a_limit_beyond_the_context_is_cut_to_fit() {
    assert_eq!(SHARED.reply(MESSAGES, json!({"max_tokens": 32_000})).await["content"][0]["text"], ANSWER);
}

#[tokio::test]
async fn a_request_for_no_tokens_warms_the_cache() {
    let fields = |limit| json!({"max_tokens": limit, "cache_salt": "warming"});
    let reply = SHARED.reply(MESSAGES, fields(0)).await;
    let usage = &reply["usage"];
    assert_eq!(
        json!([reply["content"], reply["stop_reason"], usage["output_tokens"], usage["cache_read_input_tokens"]]),
        json!([[], "max_tokens", 0, 0])
    );
    assert_eq!(SHARED.reply(MESSAGES, fields(1)).await["usage"]["cache_read_input_tokens"], 32);
    assert_eq!(types(&SHARED.events(MESSAGES, fields(0)).await), ["message_start", "message_delta", "message_stop"]);
}
