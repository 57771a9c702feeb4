use kvloom_api::ApiType::{self, Chat, Completions, Generate, Messages, Responses};
use kvloom_api::{Prompt, Render, Sampling};
use serde_json::{Value, json};

use crate::{body, header, params, parse};

#[test]
fn each_api_is_found_by_its_path() {
    for api in ApiType::ALL {
        assert_eq!(ApiType::from_path(api.path()), Some(api));
        let nested = format!("/team{}/render", api.path());
        assert_eq!((ApiType::from_path(&nested), ApiType::detect(&nested)), (None, api));
    }
    assert_eq!(ApiType::detect("/v1/models"), Chat);
}

#[test]
fn nulls_unknown_fields_and_unused_features_change_nothing() {
    let fields = json!({
        "model": null, "temperature": null, "max_tokens": null, "stop": null, "n": null, "stream": null,
        "logprobs": null, "stream_options": null, "user": "u", "novel": {"a": [1]}, "suffix": "", "bad_words": [],
        "use_beam_search": false, "tool_choice": "auto", "response_format": {"type": "text"}, "top_k": -1, "seed": -1,
    });
    for api in [Chat, Completions, Responses, Generate] {
        assert_eq!(
            parse(api, params(api, fields.clone())).0.options,
            parse(api, params(api, json!({"top_k": 0}))).0.options
        );
    }
    let fields = json!({"tools": [], "tool_choice": {"type": "auto"}, "system": null, "metadata": {"user_id": "u"}});
    assert_eq!(parse(Messages, fields).0.options, parse(Messages, json!({})).0.options);
}

#[test]
fn each_api_has_its_own_token_limit() {
    let limit = |api, fields| parse(api, fields).0.options.max_tokens.map(|max| max.count);
    assert_eq!(limit(Completions, json!({})), Some(16));
    assert_eq!(limit(Completions, json!({"max_tokens": 0, "echo": true})), Some(0));
    assert_eq!(limit(Chat, json!({})), None);
    assert_eq!(limit(Chat, json!({"max_tokens": 5.0})), Some(5));
    assert_eq!(limit(Chat, json!({"max_tokens": 5, "max_completion_tokens": 9})), Some(9));
    assert_eq!(limit(Responses, json!({"max_tokens": 5})), None);
    assert_eq!(limit(Responses, json!({"max_output_tokens": 5})), Some(5));
    assert_eq!(limit(Messages, json!({"max_tokens": 5, "max_completion_tokens": 9})), Some(5));
    assert_eq!(limit(Generate, json!({"max_tokens": 5})), None);
    assert_eq!(limit(Generate, json!({"sampling_params": {"max_tokens": 5}})), Some(5));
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
        absent: Vec::new(),
    };
    for api in ApiType::ALL {
        assert_eq!(parse(api, params(api, fields.clone())).0.options.sampling, expected);
    }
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
fn a_rendered_request_has_the_options_of_its_source() {
    let fields = json!({
        "max_tokens": 7, "max_output_tokens": 7, "min_tokens": 2, "n": 3, "temperature": 0.7, "top_p": 0.9, "top_k": 5,
        "min_p": 0.1, "presence_penalty": 0.3, "frequency_penalty": -0.3, "repetition_penalty": 1.1, "seed": -7,
        "logit_bias": {"4": 1.7}, "stop": "x", "stop_token_ids": [8], "ignore_eos": true, "prompt_logprobs": 0,
        "include_stop_str_in_output": true, "skip_special_tokens": false, "cache_salt": "s", "stream": true,
    });
    for api in ApiType::ALL.into_iter().filter(|api| api.render_path().is_some()) {
        let (mut source, render) = Render::parse(api, &body(api, fields.clone())).unwrap();
        let rendered: Value = serde_json::from_str(&render.write(
            &header(),
            &source,
            &[kvloom_api::Tokenized { token_ids: &[5, 6], spans: &[], features: Default::default(), max_tokens: 7 }],
        ))
        .unwrap();
        let (request, _) = parse(Generate, if api == Completions { rendered[0].clone() } else { rendered });
        source.options.max_tokens.as_mut().unwrap().param = "max_tokens";
        assert_eq!(request.options, source.options, "{api:?}");
        assert_eq!((request.prompts, request.stream), (vec![Prompt::Tokens(vec![5, 6])], true));
    }
}
