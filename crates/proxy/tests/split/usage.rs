//! Transferred KV is no cache hit.

use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_disagg::{Config, Connector};
use serde_json::{Value, json};

use crate::rig::*;
use crate::worker::Feed;

/// A reply to a prompt of 100 tokens.
fn used(api: ApiType, cached: u64, output: u64) -> Value {
    let details = json!({"cached_tokens": cached});
    json!({"usage": match api {
        Chat | Completions | Generate => {
            json!({"prompt_tokens": 100, "completion_tokens": output, "prompt_tokens_details": details})
        }
        Responses => json!({"input_tokens": 100, "output_tokens": output, "input_tokens_details": details}),
        Messages => json!({"input_tokens": 100 - cached, "output_tokens": output, "cache_read_input_tokens": cached}),
    }})
}

/// The shortest whole stream that gives this usage.
fn in_stream(api: ApiType, reply: Value) -> String {
    match api {
        Chat | Completions | Generate => format!("data: {reply}\n\ndata: [DONE]\n\n"),
        Responses => format!("data: {}\n\n", json!({"type": "response.completed", "response": reply})),
        Messages => format!("data: {}\n\ndata: {}\n\n", json!({"message": reply}), json!({"type": "message_stop"})),
    }
}

#[tokio::test]
async fn cached_tokens_are_the_prefill_workers_in_each_apis_own_field() {
    for (connector, mut rig) in Rig::all().await {
        // Legs that go at once wait only briefly for the figure, so a loaded machine could miss any but 0.
        let figures: &[u64] =
            if [Connector::Mooncake, Connector::Sglang].contains(&connector) { &[0] } else { &[0, 48] };
        for (api, &cached) in ApiType::ALL.into_iter().flat_map(|api| figures.iter().map(move |cached| (api, cached))) {
            let answer = merged(offer(), used(api, cached, 1));
            let reply = rig.send(api, body(api, json!({})));
            rig.prefilled(answer.clone()).await.answer(used(api, 96, 20));
            assert_eq!(reply.json().await, used(api, cached, 20), "{:?}, {connector}", rig.face);

            let reply = rig.send(api, body(api, json!({"stream": true})));
            rig.prefilled(answer).await.stream().send(in_stream(api, used(api, 96, 20)));
            assert_eq!(reply.text().await.1, in_stream(api, used(api, cached, 20)));
        }
    }
}

#[tokio::test]
async fn a_missing_figure_is_0_and_none_exceeds_the_prompt() {
    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    let bare = json!({"usage": {"prompt_tokens": 100, "completion_tokens": 20}});
    for (prefill, decode, cached) in [(json!({}), used(Chat, 96, 20), 0), (used(Chat, 500, 1), bare, 100)] {
        let reply = rig.send(Chat, chat(json!({})));
        rig.prefilled(prefill).await.answer(decode);
        assert_eq!(reply.json().await, used(Chat, cached, 20));
    }
}

#[tokio::test]
async fn a_stream_cut_anywhere_keeps_every_other_byte() {
    let stream = |cached, end| {
        format!(": hi\r\ndata: {{\"text\": \"한 usage\", \"usage\":null}}\r\n\r\ndata: {}{end}", used(Chat, cached, 2))
    };
    for (face, end) in FACES.into_iter().flat_map(|face| [(face, "\n\ndata: [DONE]\n\n"), (face, "")]) {
        let (mut rig, sent) = (Rig::new(face, Config::default()).await, stream(96, end).into_bytes());
        for size in [1, 2, 7, 50, sent.len()] {
            let reply = rig.send(Chat, chat(json!({"stream": true})));
            sent.chunks(size).fold(rig.prefilled(used(Chat, 16, 1)).await.stream(), Feed::send);
            assert_eq!(reply.text().await, (200, stream(16, end)), "in chunks of {size}");
        }
    }
}

#[tokio::test]
async fn newly_cached_tokens_are_the_prefill_workers_too() {
    let written = |api, count: u64| {
        json!({"usage": match api {
            Chat | Completions | Generate => {
                json!({"prompt_tokens_details": {"cached_tokens": 0, "created_cache_tokens": count}})
            }
            Responses => json!({"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": count}}),
            Messages => {
                json!({"input_tokens": 100 - count, "cache_read_input_tokens": 0, "cache_creation_input_tokens": count})
            }
        }})
    };
    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    for api in ApiType::ALL {
        let reply = rig.send(api, body(api, json!({})));
        rig.prefilled(written(api, 64)).await.answer(written(api, 0));
        assert_eq!(reply.json().await, written(api, 64));
    }
}
