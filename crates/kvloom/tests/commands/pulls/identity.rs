//! A pulled request gets the tokens and logprobs of a cold one. The test is the router.

use serde_json::{Value, json};

use super::{DENSE, FAILED, PULLED, engine, pulling, salted, ticket};
use crate::hybrids::{FAMILIES, model, scored, start, text};
use crate::support::{COMPLETIONS, cached_tokens};
use crate::transfer::{COMPUTED, holds_nothing, with};

#[tokio::test]
async fn a_prefix_or_a_checkpoint_comes_from_memory_or_from_disk() {
    for family in FAMILIES.into_iter().chain([DENSE]) {
        let (model, folder, body) = (model(family), tempfile::tempdir().unwrap(), scored(&text(0, 700)));
        let on_disk = ["--kv-cache-dir", folder.path().to_str().unwrap()];
        let (in_memory, restarted) = (engine(&model), start("engine", &model, &on_disk));
        let cold = in_memory.reply(COMPLETIONS, &body).await;
        start("engine", &model, &on_disk).reply(COMPLETIONS, &body).await;
        assert!(restarted.metric("kvloom_kv_disk_capacity_tokens").await > 700.0);

        for source in [in_memory, restarted] {
            let puller = engine(&model);
            let pulled = pulling(&puller, ticket(&source).await, &body).await;
            assert_eq!(pulled["choices"], cold["choices"], "{family}");
            let cached = cached_tokens(&pulled) as f64;
            assert!(cached >= 700.0 - 32.0, "{family}: {cached}");
            assert_eq!([puller.metric(PULLED).await, puller.metric(COMPUTED).await], [cached, 700.0 - cached]);
            assert!(puller.metric("kvloom_kv_pull_seconds_total").await > 0.0);
            holds_nothing(&source).await;
            holds_nothing(&puller).await;
        }
    }
}

#[tokio::test]
async fn only_what_memory_and_disk_lack_is_pulled_and_only_under_the_same_salt() {
    let (model, folder, prompt) = (model(DENSE), tempfile::tempdir().unwrap(), text(0, 200));
    let on_disk = ["--kv-cache-dir", folder.path().to_str().unwrap()];
    let (source, puller, body) = (engine(&model), start("engine", &model, &on_disk), scored(&prompt));
    let cold = source.reply(COMPLETIONS, &salted(&body, "a")).await;
    start("engine", &model, &on_disk).reply(COMPLETIONS, &salted(&scored(&prompt[..70]), "a")).await;

    for stranger in [body.clone(), salted(&body, "b")] {
        assert_eq!(cached_tokens(&pulling(&puller, ticket(&source).await, &stranger).await), 0);
    }
    let pulled = pulling(&puller, ticket(&source).await, &salted(&body, "a")).await;
    assert_eq!((&pulled["choices"], cached_tokens(&pulled)), (&cold["choices"], 192));
    assert_eq!([puller.metric("kvloom_kv_loaded_tokens_total").await, puller.metric(PULLED).await], [64.0, 128.0]);
    assert_eq!([source.metric("kvloom_kv_blocks_served_total").await, puller.metric(FAILED).await], [8.0, 0.0]);
}

pub(super) fn with_spans(opening: &[u32], documents: [&[u32]; 2]) -> Value {
    let body = scored(&[opening, documents[0], documents[1], &text(9, 6)].concat());
    let second = opening.len() + documents[0].len();
    let starts = with(body, "span_starts", json!([opening.len(), second]));
    with(starts, "cross_span_starts", json!([second + documents[1].len()]))
}

#[tokio::test]
async fn spans_are_pulled_to_other_positions() {
    for family in [DENSE, "gemma3"] {
        let (model, first, second) = (model(family), text(1, 90), text(2, 75));
        let (source, puller, alone) = (engine(&model), engine(&model), engine(&model));
        source.reply(COMPLETIONS, &with_spans(&text(3, 20), [&first, &second])).await;

        let body = with_spans(&text(4, 37), [&second, &first]);
        let pulled = pulling(&puller, ticket(&source).await, &body).await;
        assert_eq!(pulled["choices"], alone.reply(COMPLETIONS, &body).await["choices"], "{family}");
        assert_eq!(puller.metric(PULLED).await, 165.0, "{family}");
        assert_eq!(alone.metric(COMPUTED).await - puller.metric(COMPUTED).await, 165.0, "{family}");
    }
}
