//! What a proxy learns from a reply that passes through it.

use bytes::Bytes;
use kvloom_api::ApiType::{self, Responses};
use kvloom_api::{Finish, Output, PromptInfo, ReplyObserver, Usage, has_output};
use serde_json::{Value, json};

use crate::{generated, header, parse};

/// The prompt, cached and completion tokens that a reply reports, read in chunks of `size`.
fn counts(reply: &str, is_stream: bool, size: usize) -> Option<[Option<u64>; 3]> {
    let mut observer = ReplyObserver::new(is_stream);
    let first_tokens = reply.as_bytes().chunks(size).filter(|chunk| observer.observe(&Bytes::copy_from_slice(chunk)));
    let (first_tokens, usage) = (first_tokens.count(), observer.finish());
    assert_eq!(first_tokens, usize::from(usage.is_some()), "{reply}");
    usage.map(|usage| [usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens])
}

fn stream(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect()
}

#[test]
fn usage_is_found_wherever_it_is_and_nothing_passes_for_it() {
    let decoy = json!({"usage": {"prompt_tokens": 1, "input_tokens": 1}});
    let output = || Output {
        prompt: Some(PromptInfo::default()),
        text: format!("{decoy} }}}} \\"),
        finish: Some(Finish::Length),
        usage: Usage { prompt_tokens: 100, cached_tokens: 48, recomputed_tokens: 0, completion_tokens: 7 },
        ..Output::default()
    };
    for api in ApiType::ALL {
        let mut fields = json!({"stream": true, "stream_options": {"include_usage": true}});
        if api == Responses {
            fields = json!({"instructions": "Say \"{\".\n".repeat(2000), "metadata": decoy});
        }
        let (_, mut reply) = parse(api, fields);
        let whole = reply.whole(&header(), &generated(output()));
        let mut events = reply.chunks(&header(), output());
        events.extend(reply.close(&header(), Ok(output().usage)));
        let streamed: String = events.iter().map(|event| format!("data: {}\n\n", event.data)).collect();
        let mut rng = fastrand::Rng::with_seed(0);
        for size in [1, 2, rng.usize(3..100), rng.usize(100..5000), usize::MAX] {
            for (reply, is_stream) in [(&whole, false), (&streamed, true)] {
                assert_eq!(counts(reply, is_stream, size), Some([100, 48, 7].map(Some)), "{api:?} by {size}");
            }
        }
    }
}

#[test]
fn a_stream_is_complete_at_its_last_event_whatever_its_text_says() {
    for (api, text) in ApiType::ALL.into_iter().flat_map(|api| ["[DONE]", "message_stop"].map(|text| (api, text))) {
        let (_, mut reply) = parse(api, json!({"stream": true}));
        let (prompt, finish) = (Some(PromptInfo::default()), Some(Finish::Length));
        let mut events = reply.chunks(&header(), Output { prompt, text: text.into(), finish, ..Output::default() });
        events.extend(reply.close(&header(), Ok(Usage::default())));
        let mut observer = ReplyObserver::new(true);
        let first_complete = events.iter().position(|event| {
            observer.observe(&format!("data: {}\n\n", event.data).into());
            observer.is_complete()
        });
        assert_eq!(first_complete, Some(events.len() - 1), "{api:?}");
    }
}

#[test]
fn sglangs_own_route_shows_its_first_token_and_its_counts() {
    let reply = |count| {
        let counts = json!({"prompt_tokens": 100, "completion_tokens": count, "cached_tokens": 48});
        json!({"text": "a", "output_ids": [5], "meta_info": counts})
    };
    for size in [1, usize::MAX] {
        assert_eq!(counts(&reply(7).to_string(), false, size), Some([100, 48, 7].map(Some)));
        assert_eq!(counts(&stream(&[reply(1), reply(7)]), true, size), Some([100, 48, 7].map(Some)));
    }
}

#[test]
fn a_streams_later_counts_update_its_earlier_ones() {
    let usage = json!({"input_tokens": 52, "cache_read_input_tokens": 48, "output_tokens": 1});
    let start = json!({"type": "message_start", "message": {"usage": usage}});
    let end = json!({"type": "message_delta", "usage": {"output_tokens": 7}});
    assert_eq!(counts(&stream(&[start.clone(), end]), true, 9), Some([100, 48, 7].map(Some)));
    assert_eq!(counts(&stream(&[start]), true, 9), None);

    let chunk = |count| json!({"choices": [{"text": "a"}], "usage": {"prompt_tokens": 9, "completion_tokens": count}});
    assert_eq!(counts(&stream(&[1, 2, 3].map(chunk)), true, 9), Some([Some(9), None, Some(3)]));
}

#[test]
fn only_tokens_and_endings_are_output() {
    let choice = |choice: Value| json!({"choices": [choice]});
    let delta = |delta: Value| choice(json!({"delta": delta, "finish_reason": null, "token_ids": null}));
    let typed = |kind| json!({"type": kind});
    let openings = [
        delta(json!({"role": "assistant"})),
        delta(json!({"role": "assistant", "content": "", "reasoning_content": null, "tool_calls": []})),
        delta(json!({})),
        json!({"choices": [], "prompt_filter_results": []}),
        json!({"error": {"message": "content_block_delta"}}),
        json!({"type": "response.created", "response": {"instructions": "response.output_text.delta"}}),
    ];
    let kinds =
        ["ping", "error", "message_start", "content_block_start", "response.output_item.added", "response.failed"];
    for event in openings.into_iter().chain(kinds.map(typed)) {
        assert!(!has_output(event.to_string().as_bytes()), "{event}");
    }
    let outputs = [
        delta(json!({"role": "assistant", "content": "a"})),
        delta(json!({"content": ""})),
        delta(json!({"reasoning": "a"})),
        delta(json!({"role": "assistant", "tool_calls": [{"index": 0}]})),
        choice(json!({"delta": {"role": "assistant"}, "finish_reason": "stop"})),
        choice(json!({"text": "a"})),
        choice(json!({"token_ids": [1]})),
    ];
    let kinds = ["content_block_delta", "message_delta", "response.reasoning_text.delta", "response.completed"];
    for event in outputs.into_iter().chain(kinds.map(typed)) {
        assert!(has_output(event.to_string().as_bytes()), "{event}");
    }
}
