use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_api::{ApiError, Candidate, Finish, Output, PromptInfo, Scored, Usage};
use serde_json::{Value, json};

use crate::{generated, header, parse};

const USAGE: Usage = Usage { prompt_tokens: 2, cached_tokens: 1, recomputed_tokens: 0, completion_tokens: 1 };

fn candidate(id: u32, bytes: &[u8], logprob: f32) -> Candidate {
    Candidate { id, bytes: bytes.into(), logprob, rank: 1 }
}

/// The prompt "éb" and one generated token, half a character, that has no chance at all.
fn output() -> Output {
    let b = candidate(2, b"b", -0.5);
    let logprobs = vec![Scored { token: b.clone(), top: vec![b.clone()] }];
    let first_token = "é".as_bytes().into();
    Output {
        index: 0,
        prompt: Some(PromptInfo { token_ids: [1, 2].into(), text: "éb".into(), first_token, logprobs }),
        text: "\u{fffd}".into(),
        token_ids: vec![3],
        logprobs: vec![Scored { token: candidate(3, b"\xf0\x9f", f32::NEG_INFINITY), top: vec![b] }],
        finish: Some(Finish::Length),
        usage: USAGE,
        ..Output::default()
    }
}

fn whole(api: ApiType, fields: Value) -> Value {
    crate::whole(api, fields, &generated(output()))
}

#[test]
fn a_chat_reply_has_the_true_bytes_of_each_token() {
    let top = json!([{"token": "b", "logprob": -0.5, "bytes": [98]}]);
    let expected = json!({
        "id": "chatcmpl-7", "object": "chat.completion", "created": 9, "model": "m",
        "choices": [{
            "index": 0,
            "message": {"role": "assistant", "content": "\u{fffd}", "refusal": null},
            "logprobs": {"content": [{"token": "\u{fffd}", "logprob": -9999.0, "bytes": [240, 159], "top_logprobs": top}]},
            "finish_reason": "length", "stop_reason": null, "token_ids": null,
        }],
        "usage": {
            "prompt_tokens": 2, "total_tokens": 3, "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": 1, "recomputed_tokens": 0},
        },
        "prompt_logprobs": null, "prompt_token_ids": null, "kv_transfer_params": null,
    });
    assert_eq!(whole(Chat, json!({"logprobs": true, "top_logprobs": 1})), expected);
}

#[test]
fn echoed_logprobs_start_with_null_and_count_offsets_in_characters() {
    let expected = json!({
        "text_offset": [0, 1, 2],
        "token_logprobs": [null, -0.5, -9999.0],
        "tokens": ["é", "b", "\u{fffd}"],
        "top_logprobs": [null, {"b": -0.5}, {"\u{fffd}": -9999.0, "b": -0.5}],
    });
    assert_eq!(whole(Completions, json!({"echo": true, "logprobs": 1}))["choices"][0]["logprobs"], expected);
}

#[test]
fn generate_lists_the_sampled_token_first() {
    let token = |id: u32, logprob: f64| json!({"token_id": id, "logprob": logprob, "rank": 1});
    let reply = whole(Generate, json!({"sampling_params": {"logprobs": 2}}));
    assert_eq!(
        reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"],
        json!([token(3, -9999.0), token(2, -0.5)])
    );
}

#[test]
fn every_usage_has_the_same_prompt_details() {
    for api in ApiType::ALL {
        let details = &whole(api, json!({}))["usage"]["prompt_tokens_details"];
        assert_eq!(details, &json!({"cached_tokens": 1, "recomputed_tokens": 0}), "{api:?}");
    }
}

#[test]
fn a_failed_stream_ends_with_the_error_in_place_of_usage() {
    let fail = |api| {
        let (_, mut reply) = parse(api, json!({"stream": true, "stream_options": {"include_usage": true}}));
        reply.close(&header(), Err(ApiError::internal("lost")))
    };
    for api in [Chat, Completions, Generate] {
        let error = r#"{"error":{"message":"lost","type":"InternalServerError","param":null,"code":500}}"#;
        assert_eq!(fail(api).iter().map(|event| &event.data).collect::<Vec<_>>(), [error, "[DONE]"]);
    }
    for (api, names, place) in [
        (Responses, &["response.created", "response.failed"][..], "/response/error/message"),
        (Messages, &["error"], "/error/message"),
    ] {
        let events = fail(api);
        assert_eq!(events.iter().map(|event| event.name.unwrap()).collect::<Vec<_>>(), names);
        let last: Value = serde_json::from_str(&events.last().unwrap().data).unwrap();
        assert_eq!(last.pointer(place).unwrap(), "lost");
    }
}
