//! Reasoning, text and calls in each API's reply, and the settings that shape them.

use kvloom_api::ApiType::{self, Chat, Messages, Responses};
use kvloom_api::{CallDelta, Finish, Grammar, Output};
use serde_json::{Value, json};

use crate::{params, parse, whole_and_streamed};

fn stretches() -> [Output; 4] {
    let call = |x: usize| CallDelta { index: x - 1, name: Some("f".into()), arguments: format!(r#"{{"x":{x}}}"#) };
    [
        Output::default(),
        Output { reasoning: "Hm.".into(), ..Output::default() },
        Output { text: "So.".into(), ..Output::default() },
        Output { calls: vec![call(1), call(2)], finish: Some(Finish::ToolCalls), ..Output::default() },
    ]
}

fn both(api: ApiType) -> (Value, Vec<Value>) {
    whole_and_streamed(api, &json!({}), || stretches().into())
}

pub(crate) fn each(values: &[Value], pointer: &str) -> Value {
    values.iter().filter_map(|value| value.pointer(pointer).cloned()).collect()
}

#[test]
fn chat_keeps_them_in_fields_of_their_own() {
    let (whole, events) = both(Chat);
    let (message, calls) = (&whole["choices"][0]["message"], &whole["choices"][0]["message"]["tool_calls"]);
    assert_eq!(
        [&message["reasoning"], &message["content"], &whole["choices"][0]["finish_reason"]],
        ["Hm.", "So.", "tool_calls"]
    );
    assert_eq!(calls[1]["function"], json!({"name": "f", "arguments": "{\"x\":2}"}));
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    assert_eq!(each(&events, "/choices/0/delta/tool_calls"), json!([calls]));
    assert_eq!(each(&events, "/choices/0/delta/reasoning"), json!(["Hm."]));
}

#[test]
fn responses_has_an_item_for_each() {
    let (whole, events) = both(Responses);
    let items = whole["output"].as_array().unwrap();
    assert_eq!(each(items, "/type"), json!(["reasoning", "message", "function_call", "function_call"]));
    assert_eq!(each(items, "/content/0/text"), json!(["Hm.", "So."]));
    let done: Vec<_> = events.iter().filter(|event| event["type"] == "response.output_item.done").cloned().collect();
    assert_eq!((each(&done, "/item"), each(&done, "/output_index")), (json!(items), json!([0, 1, 2, 3])));
    assert_eq!(each(&events, "/delta"), json!(["Hm.", "So.", "{\"x\":1}", "{\"x\":2}"]));
    assert_eq!(events.last().unwrap()["response"]["output"], json!(items));
}

#[test]
fn messages_has_a_block_for_each() {
    let (whole, events) = both(Messages);
    let (blocks, kinds) = (whole["content"].as_array().unwrap(), json!(["thinking", "text", "tool_use", "tool_use"]));
    assert_eq!((&each(blocks, "/type"), &whole["stop_reason"]), (&kinds, &json!("tool_use")));
    assert_eq!(each(blocks, "/input"), json!([{"x": 1}, {"x": 2}]));
    assert_eq!(each(&events, "/content_block/type"), kinds);
    assert_eq!(each(&events, "/index"), json!([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]));
}

#[test]
fn every_spelling_of_a_schema_is_the_same_grammar() {
    let schema = json!({"type": "integer"});
    let flat = json!({"type": "json_schema", "schema": schema});
    for fields in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        json!({"text": {"format": flat}}),
        json!({"output_config": {"format": flat}}),
        json!({"output_format": flat}),
        json!({"structured_outputs": {"json": schema, "json_object": false, "regex": null}}),
        json!({"guided_json": schema.to_string()}),
    ] {
        for api in ApiType::ALL {
            let structure = parse(api, params(api, fields.clone())).0.options.structure;
            assert_eq!(structure.unwrap().grammar, Grammar::Json(schema.clone()));
        }
    }
}

#[test]
fn a_choice_narrows_the_tools() {
    let choose = |choice: Value| {
        let tools = parse(Chat, json!({"tools": [{"name": "f"}, {"name": "g"}], "tool_choice": choice})).0.tools?;
        Some((
            tools.functions.into_iter().map(|function| function.name).collect::<String>(),
            tools.required,
            tools.parallel,
        ))
    };
    assert_eq!(choose(json!(null)), Some(("fg".into(), false, true)));
    assert_eq!(choose(json!("none")), None);
    assert_eq!(choose(json!("required")), Some(("fg".into(), true, true)));
    assert_eq!(choose(json!({"type": "any", "disable_parallel_tool_use": true})), Some(("fg".into(), true, false)));
    for named in [json!({"type": "tool", "name": "g"}), json!({"type": "function", "function": {"name": "g"}})] {
        assert_eq!(choose(named), Some(("g".into(), true, false)));
    }
}

#[test]
fn a_models_settings_fill_only_what_the_client_left_out() {
    let mut sampling = parse(Chat, json!({"temperature": 1})).0.options.sampling;
    sampling.fall_back_on(serde_json::from_value(json!({"temperature": 0.6, "top_k": 20, "do_sample": true})).unwrap());
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (1.0, 20, 1.0));
}
