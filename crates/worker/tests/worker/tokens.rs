use kvloom_api::limits;
use serde_json::json;

use crate::{CHAT, CONTEXT, MESSAGES, RESPONSES, SHARED, json_of};

#[tokio::test]
async fn text_comes_back_from_its_tokens() {
    for text in ["Hello, wörld 🦀 .<|im_end|>", ""] {
        let reply = SHARED.reply("/tokenize", json!({"messages": null, "prompt": text})).await;
        assert_eq!(SHARED.reply("/detokenize", json!({"tokens": reply["tokens"]})).await, json!({"prompt": text}));
    }
    let reply =
        SHARED.reply("/tokenize", json!({"messages": null, "prompt": "Hello w", "return_token_strs": true})).await;
    let expected = json!({"count": 2, "max_model_len": CONTEXT, "tokens": [19556, 267], "token_strs": ["Hello", "Ġw"]});
    assert_eq!(reply, expected);
}

#[tokio::test]
async fn every_route_sees_the_same_tokens_in_a_conversation() {
    let tokens = SHARED.reply("/tokenize", json!({})).await["tokens"].take();
    for path in [CHAT, RESPONSES, MESSAGES] {
        let fields = json!({"max_tokens": 1, "max_output_tokens": 1, "return_token_ids": true});
        assert_eq!(SHARED.reply(path, fields).await["prompt_token_ids"], tokens, "{path}");
        assert_eq!(SHARED.reply(&format!("{path}/render"), json!({})).await["token_ids"], tokens, "{path}");
    }
    let count = SHARED.reply("/v1/messages/count_tokens", json!({"max_tokens": null})).await;
    assert_eq!(count["input_tokens"], tokens.as_array().unwrap().len());
}

#[tokio::test]
async fn counting_goes_past_the_context_up_to_its_own_limit() {
    let tokenize = |text: String| SHARED.post("/tokenize", json!({"messages": null, "prompt": text}));
    assert_eq!(json_of(tokenize(" a".repeat(4 * CONTEXT)).await).await["count"], 4 * CONTEXT);
    assert_eq!(json_of(tokenize("a".repeat(limits::TOKENIZE_BYTES + 1)).await).await["error"]["param"], "prompt");
}
