use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_api::{ApiError, limits};
use serde_json::{Map, Value, json};

use crate::{body, header, params, parse};

const SCHEMA: &str = "Bad Request";
const VALUE: &str = "BadRequestError";

#[track_caller]
fn check_bytes(api: ApiType, body: &[u8], kind: &str, param: &str, words: &str) {
    let error = api.parse(body).err().expect("the body is refused");
    let envelope: Value = serde_json::from_slice(&error.body()).unwrap();
    let message = error.to_string();
    assert_eq!(envelope, json!({"error": {"message": message, "type": kind, "param": param, "code": 400}}));
    assert!(message.contains(words) && message.len() < 600, "{message}");
}

#[track_caller]
fn check(api: ApiType, fields: Value, kind: &str, param: &str, words: &str) {
    check_bytes(api, &body(api, fields), kind, param, words);
}

#[test]
fn a_body_must_be_a_json_object() {
    check_bytes(Chat, br#"{"model": "#, SCHEMA, "body.10", "not valid JSON");
    check_bytes(Chat, b"", SCHEMA, "body.0", "not valid JSON");
    check_bytes(Chat, b"null", SCHEMA, "body", "JSON object");
    check_bytes(Completions, b"[1]", SCHEMA, "body", "JSON object");
    check_bytes(Completions, br#"{"prompt": "\ud800"}"#, SCHEMA, "body.prompt", "surrogate");
}

#[test]
fn a_wrong_shape_names_its_place() {
    check_bytes(Chat, b"{}", SCHEMA, "body.messages", "required");
    check(Chat, json!({"messages": [{"content": "a"}]}), SCHEMA, "body.messages.0.role", "required");
    check(Chat, json!({"messages": [{"role": "user", "content": 5}]}), SCHEMA, "body.messages.0.content", "string");
    check(Chat, json!({"max_tokens": 1.5}), SCHEMA, "body.max_tokens", "integer");
    check(Chat, json!({"temperature": "x".repeat(100_000)}), SCHEMA, "body.temperature", "number");
    check(Completions, json!({"prompt": [1, "a"]}), SCHEMA, "body.prompt", "token ids");
    check(Responses, json!({"input": null}), SCHEMA, "body.input", "required");
    check(Messages, json!({"max_tokens": null}), SCHEMA, "body.max_tokens", "required");
    check(Messages, json!({"messages": [{"role": "tool", "content": ""}]}), SCHEMA, "body.messages.0.role", "user");
    check(Generate, json!({"sampling_params": 5}), SCHEMA, "body.sampling_params", "object");
    check(Generate, json!({"sampling_params": {"n": "2"}}), SCHEMA, "sampling_params.n", "integer");
}

#[test]
fn a_bad_value_names_its_parameter() {
    let too_many_biases: Map<_, _> = (0..=limits::LOGIT_BIAS_ENTRIES).map(|id| (id.to_string(), json!(1))).collect();
    let cases = [
        ("temperature", json!(-1)),
        ("temperature", json!(2.5)),
        ("top_p", json!(0)),
        ("top_p", json!(1e-60)),
        ("top_k", json!(-2)),
        ("min_p", json!(1.5)),
        ("presence_penalty", json!(2.5)),
        ("frequency_penalty", json!(-2.5)),
        ("repetition_penalty", json!(0)),
        ("repetition_penalty", json!(1e60)),
        ("n", json!(0)),
        ("n", json!(limits::N + 1)),
        ("min_tokens", json!(-1)),
        ("seed", json!(1e30)),
        ("stop", json!([""])),
        ("stop", json!("x".repeat(limits::STOP_STRING_BYTES + 1))),
        ("stop", json!(vec!["x"; limits::STOP_STRINGS + 1])),
        ("stop_token_ids", json!([-1])),
        ("stop_token_ids", json!(vec![1; limits::STOP_TOKEN_IDS + 1])),
        ("logit_bias", json!({"word": 1})),
        ("logit_bias", json!(too_many_biases)),
        ("prompt_logprobs", json!(21)),
    ];
    for (param, value) in cases {
        for api in ApiType::ALL {
            check(api, params(api, json!({param: value})), VALUE, param, param);
        }
    }
    for api in ApiType::ALL {
        check(api, json!({"cache_salt": ""}), VALUE, "cache_salt", "empty");
        check(api, json!({"cache_hit_threshold": 1.5}), VALUE, "cache_hit_threshold", "0 to 1");
        check(api, json!({"kv_transfer_params": []}), SCHEMA, "body.kv_transfer_params", "object");
    }
    for (api, param) in [(Chat, "max_tokens"), (Completions, "max_tokens"), (Responses, "max_output_tokens")] {
        check(api, json!({param: 0}), VALUE, param, "at least 1");
    }
}

#[test]
fn fields_must_agree_with_each_other() {
    check(Chat, json!({"stream_options": {"include_usage": true}}), VALUE, "stream_options", "`stream`");
    check(Chat, json!({"top_logprobs": 2}), VALUE, "top_logprobs", "`logprobs`");
    check(Chat, json!({"max_tokens": 2, "min_tokens": 3}), VALUE, "min_tokens", "0 to 2");
    check(Chat, json!({"stream": true, "prompt_logprobs": 1}), VALUE, "prompt_logprobs", "stream");
    let both = json!({"continue_final_message": true, "add_generation_prompt": true});
    check(Chat, both, VALUE, "continue_final_message", "add_generation_prompt");
    check(Completions, json!({"prompt": vec!["a"; 9], "n": limits::N}), VALUE, "n", "1024 choices");
}

#[test]
fn prompts_are_neither_empty_nor_endless() {
    for prompt in [json!(null), json!(""), json!([]), json!([[]]), json!(["a", ""]), json!(vec!["a"; 1025])] {
        check(Completions, json!({"prompt": prompt}), VALUE, "prompt", "prompt");
    }
    check(Completions, json!({"prompt": [5, -3]}), VALUE, "prompt", "-3");
    check(Chat, json!({"messages": []}), VALUE, "messages", "empty");
    check(Messages, json!({"messages": [], "system": "a"}), VALUE, "messages", "empty");
    check(Responses, json!({"input": []}), VALUE, "input", "empty");
    check(Generate, json!({"token_ids": []}), VALUE, "token_ids", "empty");
}

#[test]
fn a_missing_feature_is_refused_by_name() {
    let sound = json!([{"role": "user", "content": [{"type": "audio_url", "audio_url": {"url": "data:,"}}]}]);
    let cases = [
        ("messages", sound, "audio_url"),
        ("tool_choice", json!("required"), "does not offer"),
        ("tool_choice", json!({"type": "function", "function": {"name": "f"}}), "does not offer"),
        ("structured_outputs", json!({"regex": "a+", "choice": ["a"]}), "cannot be used with `regex`"),
        ("structured_outputs", json!({"structural_tag": "{}"}), "not supported"),
        ("suffix", json!("end"), "suffix"),
        ("use_beam_search", json!(true), "beam search"),
    ];
    for (param, value, feature) in cases {
        check(Chat, json!({param: value}), VALUE, param, feature);
    }
}

#[test]
fn each_api_refuses_missing_features_in_its_own_words() {
    let turn = |kind| json!([{"role": "user", "content": [{"type": kind, "file_id": "f"}]}]);
    let cases = [
        (Responses, "previous_response_id", json!("resp_1"), "stored response"),
        (Responses, "conversation", json!({"id": "conv_1"}), "stored conversation"),
        (Responses, "background", json!(true), "background"),
        (Responses, "tool_choice", json!({"type": "web_search"}), "hosted tools"),
        (Responses, "input", json!([{"type": "compaction", "encrypted_content": "x"}]), "compaction"),
        (Responses, "input", json!([{"type": "item_reference", "id": "msg_1"}]), "stored response"),
        (Responses, "input", turn("input_file"), "input_file"),
        (Messages, "thread", json!({"type": "create"}), "stored thread"),
        (Messages, "messages", turn("container_upload"), "container_upload"),
        (
            Generate,
            "features",
            json!({"mm_hashes": {"audio": ["a"]}, "mm_placeholders": {"audio": [{"offset": 0, "length": 1}]}}),
            "media",
        ),
    ];
    for (api, param, value, feature) in cases {
        check(api, json!({param: value}), VALUE, param, feature);
    }
}

#[test]
fn a_damaged_body_is_served_or_refused_with_400() {
    let mut rng = fastrand::Rng::with_seed(1);
    let fields = json!({"stop": ["é", "b"], "logit_bias": {"1": 2}, "n": 2, "stream": true, "documents": [{"a": 1e3}]});
    let mut refused = 0;
    for _ in 0..2000 {
        let api = ApiType::ALL[rng.usize(..ApiType::ALL.len())];
        let mut bytes = body(api, fields.clone());
        let place = rng.usize(..bytes.len());
        bytes[place] = rng.choice(*b"{}[]\",:-09e. \n\\\xff").unwrap();
        if let Err(error) = api.parse(&bytes) {
            assert_eq!(error.status(), 400, "{}", String::from_utf8_lossy(&bytes));
            refused += 1;
        }
    }
    assert!((1000..2000).contains(&refused), "{refused}");
}

#[test]
fn messages_has_anthropics_type_for_each_status() {
    for (status, kind) in [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (403, "permission_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
        (429, "rate_limit_error"),
        (502, "api_error"),
        (503, "overloaded_error"),
        (504, "timeout_error"),
    ] {
        let error = ApiError::new(status.try_into().unwrap(), "no");
        let event = parse(Messages, json!({})).1.close(&header(), Err(error)).remove(0);
        let error = json!({"type": kind, "message": "no", "param": null, "code": status});
        assert_eq!(event.data.parse::<Value>().unwrap(), json!({"type": "error", "error": error}));
    }
}
