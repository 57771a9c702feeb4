use kvloom_api::ApiType::{self, Chat, Messages, Responses};
use kvloom_api::{Conversation, Prompt};
use serde_json::{Value, json};

use crate::parse;

pub(crate) fn conversation(api: ApiType, fields: Value) -> Conversation {
    match parse(api, fields).0.prompts.remove(0) {
        Prompt::Chat(conversation) => conversation,
        other => panic!("not a conversation: {other:?}"),
    }
}

#[test]
fn a_conversation_reads_the_same_in_every_api() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..50 {
        let mut text = || rng.choice(["a", " b ", "é\n", "\"c\""]).unwrap();
        let (system, texts) = (text(), [[text(), text()], [text(), text()], [text(), text()]]);
        let turns = |user: &str, assistant: &str| {
            let turn = |((role, kind), texts): ((&str, &str), [&str; 2])| json!({"role": role, "content": texts.map(|text| json!({"type": kind, "text": text}))});
            let roles = [("user", user), ("assistant", assistant), ("user", user)];
            roles.into_iter().zip(texts).map(turn).collect::<Vec<_>>()
        };
        let messages = [vec![json!({"role": "system", "content": system})], turns("text", "text")].concat();
        let chat = conversation(Chat, json!({"messages": messages}));
        let input = turns("input_text", "output_text");
        assert_eq!(conversation(Responses, json!({"instructions": system, "input": input})), chat);
        for system in [json!(system), json!([{"type": "text", "text": system}])] {
            assert_eq!(conversation(Messages, json!({"system": system, "messages": turns("text", "text")})), chat);
        }
    }
}

#[test]
fn each_api_has_its_own_sign_to_continue_the_last_message() {
    let continues = |api, fields| conversation(api, fields).continue_final_message;
    let last = |status: Option<&str>| json!([{"role": "assistant", "content": "a", "status": status}]);
    assert!(!continues(Chat, json!({"messages": last(None)})));
    assert!(continues(Messages, json!({"messages": last(None)})));
    assert!(!continues(Responses, json!({"input": last(Some("completed"))})));
    assert!(continues(Responses, json!({"input": last(Some("incomplete"))})));
}

#[test]
fn a_billing_block_stays_out_of_the_prompt() {
    let system =
        ["x-anthropic-billing-header: cch=1f3;", "Be brief."].map(|text| json!({"type": "text", "text": text}));
    assert_eq!(
        conversation(Messages, json!({"system": system})),
        conversation(Messages, json!({"system": "Be brief."}))
    );
}

#[test]
fn messages_reach_the_template_as_plain_text() {
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": "kim"},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\":1}"}}]},
    ]);
    let expected = json!([
        {"role": "user", "content": "a\nb", "name": "kim"},
        {"role": "assistant", "content": "", "tool_calls": [
            {"id": null, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}},
        ]},
    ]);
    assert_eq!(json!(conversation(Chat, json!({"messages": messages})).messages), expected);
}

#[test]
fn tools_and_template_arguments_keep_their_key_order() {
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": {"zone": 1, "amount": 2}}});
    let fields = json!({"chat_template_kwargs": {"think": false}, "tools": [tool]});
    let variables = json!(conversation(Chat, fields).variables).to_string();
    assert_eq!(variables, format!(r#"{{"think":false,"tools":[{tool}]}}"#));
}

#[test]
fn a_tool_loop_is_one_conversation_in_every_api() {
    let (ask, schema) = (json!({"role": "user", "content": "hi"}), json!({"type": "object"}));
    let chat = json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "messages": [
        ask,
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [
            {"id": "a", "function": {"name": "f", "arguments": "{\"x\": 1}"}}, {"id": "b", "function": {"name": "f"}},
        ]},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": ""},
        ask,
    ]});
    let responses = json!({"tools": [{"type": "function", "name": "f", "parameters": schema}], "input": [
        ask,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": "So."},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{\"x\": 1}"},
        {"type": "function_call", "call_id": "b", "name": "f", "arguments": ""},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "function_call_output", "call_id": "b", "output": ""},
        ask,
    ]});
    let messages = json!({"tools": [{"name": "f", "input_schema": schema}], "messages": [
        ask,
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": "So."},
            {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
            {"type": "tool_use", "id": "b", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "1"}]},
            {"type": "tool_result", "tool_use_id": "b"},
            {"type": "text", "text": "hi"},
        ]},
    ]});
    let expected = conversation(Chat, chat);
    assert_eq!(conversation(Responses, responses), expected);
    assert_eq!(conversation(Messages, messages), expected);
}
