use serde_json::{Value, json};

use crate::{COMPLETIONS, CONTEXT, LOADED, PROMPT_IDS, SHARED, joined, merge};

/// Checks a choice's text and end, streamed and not. Unstopped, the text is " Paris. Paris is".
async fn check(fields: Value, text: &str, finish_reason: &str, stop_reason: Value) {
    let choice = SHARED.choice(COMPLETIONS, fields.clone()).await;
    assert_eq!(json!([choice["text"], choice["finish_reason"]]), json!([text, finish_reason]), "{fields}");
    assert_eq!(choice["stop_reason"], stop_reason);
    let chunks = SHARED.chunks(COMPLETIONS, fields).await;
    assert_eq!([joined(&chunks, 0, "/text"), joined(&chunks, 0, "/finish_reason")], [text, finish_reason]);
}

#[tokio::test]
async fn a_stop_string_is_cut_even_across_tokens() {
    check(json!({"stop": "."}), " Paris", "stop", json!(".")).await;
    check(json!({"stop": ["never", "is. P"]}), " Par", "stop", json!("is. P")).await;
    check(json!({"stop": "is. P", "include_stop_str_in_output": true}), " Paris. P", "stop", json!("is. P")).await;
    check(json!({"stop": ". Paris!", "max_tokens": 3}), " Paris. Paris", "length", json!(null)).await;
    check(json!({"stop": "Paris", "min_tokens": 1}), " Paris. ", "stop", json!("Paris")).await;
}

#[tokio::test]
async fn a_stop_token_is_reported_by_id() {
    check(json!({"stop_token_ids": [30]}), " Paris", "stop", json!(30)).await;
    check(json!({"stop_token_ids": [30], "include_stop_str_in_output": true}), " Paris.", "stop", json!(30)).await;
}

#[tokio::test]
async fn a_reply_that_ends_inside_a_character_shows_it_once() {
    let ids = LOADED.1.tokenizer().encode("🦀", false).unwrap();
    let fields = json!({"logit_bias": {ids[0].to_string(): 100}, "max_tokens": 1});
    check(fields, "\u{fffd}", "length", json!(null)).await;
}

#[tokio::test]
async fn the_default_is_sixteen_tokens_and_the_context_cuts_any_limit() {
    let reply = SHARED.reply(COMPLETIONS, json!({"max_tokens": null, "ignore_eos": true})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 16);
    let reply = SHARED.reply(COMPLETIONS, json!({"prompt": vec![30; CONTEXT - 2], "ignore_eos": true})).await;
    assert_eq!(
        json!([reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]]),
        json!([CONTEXT, "length"])
    );
}

#[tokio::test]
async fn batched_prompts_are_indexed_by_prompt_then_choice() {
    let fields = json!({"prompt": ["The capital of France is", "one, two, three,"], "n": 2, "max_tokens": 1});
    let reply = SHARED.reply(COMPLETIONS, fields.clone()).await;
    let chunks = SHARED.chunks(COMPLETIONS, fields).await;
    for (index, text) in [" Paris", " Paris", " four", " four"].into_iter().enumerate() {
        assert_eq!(json!([reply["choices"][index]["index"], reply["choices"][index]["text"]]), json!([index, text]));
        assert_eq!(joined(&chunks, index, "/text"), text);
    }
    assert_eq!(json!([reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]]), json!([11, 4]));
}

#[tokio::test]
async fn a_token_prompt_is_answered_as_its_text_is() {
    let fields = json!({"max_tokens": 2, "logprobs": 1, "return_token_ids": true, "return_tokens_as_token_ids": true});
    let choice = SHARED.choice(COMPLETIONS, fields.clone()).await;
    assert_eq!(choice["prompt_token_ids"], json!(PROMPT_IDS));
    assert_eq!(choice["logprobs"]["tokens"], json!(["token_id:7042", "token_id:30"]));
    assert_eq!(SHARED.choice(COMPLETIONS, merge(fields, json!({"prompt": PROMPT_IDS}))).await, choice);
}

#[tokio::test]
async fn echo_scores_a_prompt_exactly_as_generation_does() {
    let generated = SHARED.choice(COMPLETIONS, json!({"max_tokens": 1, "logprobs": 2})).await;
    let prompt = [&PROMPT_IDS[..], &[7042]].concat();
    let reply =
        SHARED.reply(COMPLETIONS, json!({"prompt": [prompt], "echo": true, "max_tokens": 0, "logprobs": 2})).await;
    let (choice, logprobs) = (&reply["choices"][0], &reply["choices"][0]["logprobs"]);
    assert_eq!(json!([choice["text"], choice["finish_reason"]]), json!(["The capital of France is Paris", "length"]));
    assert_eq!(logprobs["text_offset"], json!([0, 3, 11, 14, 21, 24]));
    assert_eq!(logprobs["token_logprobs"][0], json!(null));
    assert_eq!(logprobs["top_logprobs"][5], generated["logprobs"]["top_logprobs"][0]);
    assert_eq!(reply["usage"]["completion_tokens"], 0);
}

#[tokio::test]
async fn a_stream_echoes_once_and_its_offsets_run_on() {
    let chunks = SHARED.chunks(COMPLETIONS, json!({"echo": true, "max_tokens": 2, "logprobs": 0})).await;
    assert_eq!(joined(&chunks, 0, "/text"), "The capital of France is Paris.");
    assert_eq!(chunks[1]["choices"][0]["logprobs"]["text_offset"], json!([30]));
}

#[tokio::test]
async fn prompt_logprobs_are_keyed_by_token_id() {
    let choice = SHARED.choice(COMPLETIONS, json!({"prompt_logprobs": 1, "max_tokens": 1})).await;
    let rows = choice["prompt_logprobs"].as_array().unwrap();
    assert!(rows.len() == 5 && rows[0].is_null(), "{choice}");
    assert_eq!(rows[3]["4649"]["decoded_token"], " France");
    assert!(rows[1..].iter().all(|row| row.as_object().unwrap().values().any(|token| token["rank"] == 1)));
}
