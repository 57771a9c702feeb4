use serde_json::json;

use crate::{ANSWER, CHAT, MODEL, SHARED, joined};

#[tokio::test]
async fn a_chat_runs_to_its_end_token() {
    let reply = SHARED.reply(CHAT, json!({"model": MODEL, "max_tokens": null})).await;
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!(MODEL)));
    let choice = &reply["choices"][0];
    assert_eq!(choice["message"], json!({"role": "assistant", "content": ANSWER, "refusal": null}));
    assert_eq!((&choice["finish_reason"], &choice["stop_reason"]), (&json!("stop"), &json!(null)));
    assert_eq!((&reply["usage"]["prompt_tokens"], &reply["usage"]["total_tokens"]), (&json!(37), &json!(45)));
}

#[tokio::test]
async fn a_stream_has_a_role_then_tokens_then_usage() {
    let chunks = SHARED.chunks(CHAT, json!({"max_tokens": 12, "stream_options": {"include_usage": true}})).await;
    let [first, .., last, usage] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!(first["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(joined(&chunks, 0, "/delta/content"), ANSWER);
    assert_eq!(joined(&chunks, 0, "/finish_reason"), "stop");
    assert_eq!(last["choices"][0]["delta"], json!({}));
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(8)));
    assert!(chunks.iter().all(|chunk| chunk["id"] == first["id"] && chunk["object"] == "chat.completion.chunk"));
    assert!(last.get("usage").is_none());
}

#[tokio::test]
async fn continuous_usage_counts_up() {
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let chunks = SHARED.chunks(CHAT, json!({"max_completion_tokens": 2, "stream_options": options})).await;
    assert_eq!(
        chunks.iter().map(|chunk| chunk["usage"]["completion_tokens"].clone()).collect::<Vec<_>>(),
        [0, 1, 2, 2]
    );
}

#[tokio::test]
async fn logprobs_and_token_ids_are_the_same_streamed_or_not() {
    let fields = json!({"max_tokens": 2, "logprobs": true, "top_logprobs": 20, "return_token_ids": true});
    let (reply, chunks) = (SHARED.reply(CHAT, fields.clone()).await, SHARED.chunks(CHAT, fields).await);
    let choice = &reply["choices"][0];
    assert_eq!(choice["token_ids"], json!([504, 3575]));
    let first = &choice["logprobs"]["content"][0];
    assert_eq!((&first["token"], &first["bytes"]), (&json!("The"), &json!([84, 104, 101])));
    assert!((first["logprob"].as_f64().unwrap() + 0.169).abs() < 0.1, "{first}");
    assert_eq!(first["top_logprobs"].as_array().unwrap().len(), 20);
    assert_eq!(chunks[1]["choices"][0]["logprobs"]["content"], json!([first]));
    assert_eq!(chunks[0]["prompt_token_ids"], reply["prompt_token_ids"]);
    assert_eq!(reply["prompt_token_ids"].as_array().unwrap().len(), 37);
}

#[tokio::test]
async fn the_end_token_can_be_put_off_ignored_or_shown() {
    let choice = SHARED.choice(CHAT, json!({"max_tokens": 9, "min_tokens": 9, "return_token_ids": true})).await;
    let ids = choice["token_ids"].as_array().unwrap();
    assert!(ids.len() == 9 && !ids.contains(&json!(2)), "{choice}");
    let choice = SHARED.choice(CHAT, json!({"max_tokens": 8, "ignore_eos": true})).await;
    assert_eq!((&choice["message"]["content"], &choice["finish_reason"]), (&json!(ANSWER), &json!("length")));
    let choice = SHARED.choice(CHAT, json!({"max_tokens": 8, "ignore_eos": true, "skip_special_tokens": false})).await;
    assert_eq!(choice["message"]["content"], format!("{ANSWER}<|im_end|>"));
}

#[tokio::test]
async fn the_final_message_can_be_continued_and_echoed() {
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]},
        {"role": "assistant", "content": "The capital of France is"},
    ]);
    let fields = json!({"messages": messages, "continue_final_message": true, "echo": true});
    assert_eq!(SHARED.choice(CHAT, fields).await["message"]["content"], ANSWER);
}

#[tokio::test]
async fn the_generation_prompt_can_be_left_out() {
    let reply = SHARED.reply(CHAT, json!({"add_generation_prompt": false, "max_tokens": 1})).await;
    assert_eq!(reply["usage"]["prompt_tokens"], 33);
}
