use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{COMPLETIONS, SHARED, merge};

async fn texts(fields: Value) -> Vec<String> {
    let reply = SHARED.reply(COMPLETIONS, fields).await;
    reply["choices"].as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_seed_repeats_a_reply_whose_choices_differ() {
    let sample = |seed: Option<i64>| texts(json!({"temperature": 2, "n": 4, "seed": seed}));
    let first = sample(Some(-7)).await;
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), 4);
    assert_eq!(sample(Some(-7)).await, first);
    assert_ne!(sample(Some(99)).await, first);
    assert_ne!(sample(None).await, sample(None).await);
}

#[tokio::test]
async fn each_filter_at_its_tightest_is_greedy() {
    for filter in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"min_p": 1})] {
        let fields = merge(json!({"temperature": 2, "seed": 1, "max_tokens": 2}), filter);
        assert_eq!(texts(fields.clone()).await, [" Paris."], "{fields}");
    }
}

#[tokio::test]
async fn a_bias_forces_or_bans_a_token() {
    assert_eq!(texts(json!({"logit_bias": {"30": 100}})).await, ["...."]);
    assert!(!texts(json!({"logit_bias": {"7042": -100}})).await[0].contains(" Paris"));
}

#[tokio::test]
async fn each_penalty_turns_a_repeat_away() {
    assert_eq!(texts(json!({"max_tokens": 3})).await, [" Paris. Paris"]);
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        let text = texts(json!({penalty: 2, "max_tokens": 3})).await.remove(0);
        assert_eq!(text.matches(" Paris").count(), 1, "{penalty}: {text}");
    }
}
