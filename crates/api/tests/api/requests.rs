use kvloom_api::ApiType::{self, Chat, Completions};
use kvloom_api::{Conversation, Prompt, Sampling};
use serde_json::{Value, json};

use crate::parse;

fn conversation(fields: Value) -> Conversation {
    match parse(Chat, fields).0.prompts.remove(0) {
        Prompt::Chat(conversation) => conversation,
        other => panic!("not a conversation: {other:?}"),
    }
}

#[test]
fn each_api_is_found_by_its_path() {
    for api in ApiType::ALL {
        assert_eq!(ApiType::from_path(api.path()), Some(api));
    }
    assert_eq!(ApiType::from_path("/v1/models"), None);
}

#[test]
fn nulls_unknown_fields_and_unused_features_change_nothing() {
    let fields = json!({
        "model": null, "temperature": null, "max_tokens": null, "stop": null, "n": null, "stream": null,
        "logprobs": null, "stream_options": null, "user": "u", "novel": {"a": [1]}, "suffix": "", "bad_words": [],
        "use_beam_search": false, "tool_choice": "auto", "response_format": {"type": "text"}, "top_k": -1, "seed": -1,
    });
    for api in [Chat, Completions] {
        assert_eq!(parse(api, fields.clone()).0.options, parse(api, json!({})).0.options);
    }
}

#[test]
fn each_api_has_its_own_token_limit() {
    let limit = |api, fields| parse(api, fields).0.options.max_tokens.map(|max| max.count);
    assert_eq!(limit(Completions, json!({})), Some(16));
    assert_eq!(limit(Completions, json!({"max_tokens": 0, "echo": true})), Some(0));
    assert_eq!(limit(Chat, json!({})), None);
    assert_eq!(limit(Chat, json!({"max_tokens": 5.0})), Some(5));
    assert_eq!(limit(Chat, json!({"max_tokens": 5, "max_completion_tokens": 9})), Some(9));
}

#[test]
fn sampling_fields_are_read() {
    let fields = json!({
        "temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "presence_penalty": -1, "frequency_penalty": 2,
        "repetition_penalty": 1.5, "logit_bias": {"9": 1e30, "3": -2}, "seed": -2,
    });
    let expected = Sampling {
        temperature: 0.5,
        top_p: 0.25,
        top_k: 7,
        min_p: 0.125,
        presence_penalty: -1.0,
        frequency_penalty: 2.0,
        repetition_penalty: 1.5,
        logit_bias: vec![(3, -2.0), (9, 100.0)],
        seed: Some(u64::MAX - 1),
    };
    assert_eq!(parse(Chat, fields).0.options.sampling, expected);
}

#[test]
fn a_prompt_has_four_forms() {
    let prompts = |prompt| parse(Completions, json!({"prompt": prompt})).0.prompts;
    assert_eq!(prompts(json!("a")), [Prompt::Text("a".into())]);
    assert_eq!(prompts(json!(["a", "b"])), [Prompt::Text("a".into()), Prompt::Text("b".into())]);
    assert_eq!(prompts(json!([5, 6])), [Prompt::Tokens(vec![5, 6])]);
    assert_eq!(prompts(json!([[5], [6, 7]])), [Prompt::Tokens(vec![5]), Prompt::Tokens(vec![6, 7])]);
}

#[test]
fn messages_reach_the_template_as_plain_text() {
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": "kim"},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\":1}"}}]},
    ]);
    let expected = json!([
        {"role": "user", "content": "a\nb", "name": "kim"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
    ]);
    assert_eq!(json!(conversation(json!({"messages": messages})).messages), expected);
}

#[test]
fn tools_and_template_arguments_keep_their_key_order() {
    let fields = json!({"chat_template_kwargs": {"think": false}, "tools": [{"zone": 1, "amount": 2}]});
    let variables = json!(conversation(fields).variables).to_string();
    assert_eq!(variables, r#"{"think":false,"tools":[{"zone":1,"amount":2}]}"#);
}
