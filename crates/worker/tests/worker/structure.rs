use serde_json::{Value, json};

use crate::{CHAT, COMPLETIONS, GENERATE, SHARED, json_of};

#[tokio::test]
async fn every_sample_fits_its_grammar_and_ends_with_it() {
    let fields = json!({
        "structured_outputs": {"regex": "[a-c]{2}-[0-9]"}, "n": 6, "temperature": 2, "seed": 1,
        "max_tokens": 20, "min_tokens": 10, "ignore_eos": true,
    });
    for choice in SHARED.reply(COMPLETIONS, fields).await["choices"].as_array().unwrap() {
        let text = choice["text"].as_str().unwrap();
        assert!(matches!(text.as_bytes(), [b'a'..=b'c', b'a'..=b'c', b'-', b'0'..=b'9']), "{text}");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[tokio::test]
async fn a_rendered_request_keeps_its_grammar() {
    let fields = json!({"guided_choice": ["Lyon", "Nice"], "return_token_ids": true, "max_tokens": 9});
    let direct = SHARED.choice(CHAT, fields.clone()).await;
    assert!(["Lyon", "Nice"].contains(&direct["message"]["content"].as_str().unwrap()));
    let rendered = SHARED.reply("/v1/chat/completions/render", fields).await;
    assert_eq!(SHARED.choice(GENERATE, rendered).await["token_ids"], direct["token_ids"]);
}

#[tokio::test]
async fn a_bad_or_enormous_schema_gets_400() {
    let wide: Value = (0..100_000).map(|n| (format!("field {n}"), json!({"type": "string"}))).collect();
    for (schema, cause) in [(json!({"type": "word"}), "word"), (json!({"properties": wide}), "at most")] {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let error = json_of(SHARED.post(CHAT, json!({"response_format": format})).await).await["error"].take();
        assert!(error["code"] == 400 && error["param"] == "response_format", "{error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_grammar_that_fails_part_way_is_the_clients_fault() {
    // The model's vocabulary has no token for the third character.
    let fields = |max_tokens| json!({"guided_regex": r"[ab][cd]\x04", "max_tokens": max_tokens});
    assert_eq!(SHARED.post(COMPLETIONS, fields(1)).await.status(), 200);
    let error = json_of(SHARED.post(COMPLETIONS, fields(8)).await).await["error"].take();
    assert!(error["code"] == 400 && error["param"] == "guided_regex", "{error}");
}
