//! What agents send: every kind of tool, choice, block and item is translated or skipped.

use kvloom_api::ApiType::{self, Chat, Messages, Responses};
use kvloom_api::{Grammar, limits, without_billing_line, without_billing_line_escaped};
use serde_json::{Value, json};

use crate::conversations::conversation;
use crate::{body, parse};

/// The names in the template's list, and those that the reply may call.
fn tool_names(api: ApiType, fields: &Value) -> [String; 2] {
    let listed = conversation(api, fields.clone());
    let listed: Vec<_> = listed.tools().iter().map(|tool| tool["function"]["name"].as_str().unwrap()).collect();
    let callable = parse(api, fields.clone()).0.tools.map(|tools| tools.functions).unwrap_or_default();
    [listed.join(" "), callable.into_iter().map(|function| function.name).collect::<Vec<_>>().join(" ")]
}

/// Each message on a line: its role, the id that it answers, its text, and its calls.
fn outline(api: ApiType, history: Value) -> Vec<String> {
    outline_of(api, json!({api.conversation_field().unwrap(): history}))
}

fn outline_of(api: ApiType, fields: Value) -> Vec<String> {
    let line = |message: Value| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| {
            format!("{}={}{}", text(&call["id"]), text(&call["function"]["name"]), call["function"]["arguments"])
        });
        let own = ["role", "tool_call_id", "reasoning", "content"].map(|name| text(&message[name]));
        own.into_iter().chain(calls).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" | ")
    };
    conversation(api, fields).messages.into_iter().map(Value::from).map(line).collect()
}

fn refusal(api: ApiType, fields: Value) -> String {
    api.parse(&body(api, fields)).err().expect("it is refused").to_string()
}

fn responses_tools() -> Value {
    json!([
        {"type": "function", "name": "run"},
        {"type": "namespace", "name": "crew", "description": "Other agents.", "tools": [
            {"type": "function", "name": "hire", "description": "Starts one."}, {"type": "custom", "name": "tell"},
        ]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: \"x\""}},
        {"type": "web_search"},
        {"type": "mcp", "server_label": "s"},
        {"type": "shell", "environment": {"type": "container_auto"}},
        {"type": "apply_patch"},
        {"type": "not_invented_yet"},
    ])
}

#[test]
fn a_clients_tools_become_functions_and_hosted_ones_are_skipped() {
    let fields = json!({"tools": responses_tools()});
    assert_eq!(tool_names(Responses, &fields), ["run crew__hire crew__tell patch apply_patch"; 2]);
    let tools = conversation(Responses, fields).tools().to_vec();
    assert_eq!(tools[1]["function"]["description"], "Starts one.\n\nAbout all crew tools: Other agents.");
    let input = json!({"type": "string", "description": "Text that fits this lark grammar:\nstart: \"x\""});
    assert_eq!(tools[3]["function"]["parameters"]["properties"], json!({"input": input}));

    let tools = json!([
        {"type": "custom", "name": "own", "input_schema": {}},
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "edit"},
        {"type": "web_search_20250305", "name": "web_search"},
    ]);
    assert_eq!(tool_names(Messages, &json!({"tools": tools})), ["own bash edit"; 2]);
    assert_eq!(tool_names(Chat, &json!({"tools": [{"type": "custom", "custom": {"name": "c"}}]})), ["c"; 2]);
    let hosted = json!({"tools": [{"type": "web_search"}], "tool_choice": "auto"});
    assert_eq!(conversation(Responses, hosted), conversation(Responses, json!({})));
}

#[test]
fn two_tools_cannot_share_a_flat_name() {
    let tools = json!([{"name": "a__b"}, {"type": "namespace", "name": "a", "tools": [{"name": "b"}]}]);
    assert!(refusal(Responses, json!({"tools": tools})).contains("`a__b`"));
}

#[test]
fn a_choice_narrows_the_calls_and_leaves_the_prompt() {
    let allowed =
        json!([{"type": "function", "name": "run"}, {"type": "namespace", "name": "crew"}, {"type": "web_search"}]);
    let nested = json!({"mode": "required", "tools": [{"type": "custom", "custom": {"name": "patch"}}]});
    for (choice, callable, required) in [
        (json!({"type": "allowed_tools", "mode": "auto", "tools": allowed}), "run crew__hire crew__tell", false),
        (json!({"type": "allowed_tools", "allowed_tools": nested}), "patch", true),
        (json!({"type": "function", "name": "hire", "namespace": "crew"}), "crew__hire", true),
        (json!({"type": "custom", "name": "tell"}), "crew__tell", true),
        (json!({"type": "apply_patch"}), "apply_patch", true),
    ] {
        let fields = json!({"tools": responses_tools(), "tool_choice": choice});
        assert_eq!(tool_names(Responses, &fields), ["run crew__hire crew__tell patch apply_patch", callable]);
        assert_eq!(parse(Responses, fields).0.tools.unwrap().required, required);
    }
}

#[test]
fn a_tool_that_arrives_later_leaves_the_start_of_the_prompt_alone() {
    let announced = "These tools can now be called:\n{\"name\":\"late\"}";
    let reference = json!([{"type": "tool_reference", "tool_name": "late"}]);
    let claude = json!({"tools": [{"name": "find"}, {"name": "late", "defer_loading": true}], "messages": [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": reference}]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "find"}}]},
    ]});
    assert_eq!(tool_names(Messages, &claude), ["find", "late"]);
    let withdrawn = "system | The tool find can no longer be called.";
    assert_eq!(outline_of(Messages, claude), [&format!("tool | 1 | {announced}"), withdrawn]);

    let codex = json!({"tools": [{"type": "tool_search", "execution": "client"}], "input": [
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "function", "name": "late"}]},
        {"type": "configuration_update", "tools": {"add": [{"definition": {"name": "last"}}], "remove": [{"name": "late"}]}},
    ]});
    assert_eq!(tool_names(Responses, &codex), ["tool_search", "tool_search last"]);
    let call = r#"assistant | 1=tool_search{"query":"q"}"#;
    assert_eq!(outline_of(Responses, codex)[..2], [call, &format!("tool | 1 | {announced}")]);
}

#[test]
fn tools_are_listed_if_the_model_could_not_find_them_otherwise() {
    let late = json!({"name": "late", "defer_loading": true});
    let hosted = json!({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"});
    assert_eq!(tool_names(Messages, &json!({"tools": [hosted, {"name": "a"}, late]}))[0], "a late");
    assert_eq!(tool_names(Messages, &json!({"tools": [late]}))[0], "late");
    let namespace = json!({"type": "namespace", "name": "functions", "tools": [{"name": "run"}]});
    let input = json!([{"type": "additional_tools", "tools": [namespace]}, {"role": "user", "content": "hi"}]);
    assert_eq!(tool_names(Responses, &json!({"input": input})), ["run"; 2]);
}

#[test]
fn references_cannot_multiply_without_bound() {
    let members: Vec<_> = (0..limits::TOOLS).map(|name| json!({"name": name.to_string()})).collect();
    let update =
        json!({"type": "configuration_update", "tools": {"add": [{"reference": {"type": "namespace", "name": "n"}}]}});
    let fields = json!({"tools": [{"type": "namespace", "name": "n", "tools": members}], "input": vec![update; 100]});
    assert!(refusal(Responses, fields).contains("more than 16384 times"));
}

#[test]
fn every_item_is_translated_or_skipped() {
    let input = json!([
        {"type": "message", "role": "user", "content": [
            {"type": "input_text", "text": "Go."},
            {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,aGk="},
            {"type": "not_invented_yet"},
        ]},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "web_search_call", "id": "w", "action": {"type": "search"}},
        {"type": "mcp_list_tools", "id": "l", "tools": []},
        {"type": "mcp_call", "id": "m", "name": "ask", "arguments": "{\"a\": 1}", "output": "42"},
        {"type": "function_call", "call_id": "1", "namespace": "crew", "name": "hire", "arguments": "{}"},
        {"role": "assistant", "content": "And:"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+x"},
        {"type": "shell_call", "call_id": "3", "action": {"commands": ["ls"]}},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "file_id": "f"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "done"},
        {"type": "shell_call_output", "call_id": "3", "output": [{"stdout": "a"}]},
        {"type": "current_time_reminder", "current_time": "noon"},
        {"type": "agent_message", "author": "a", "content": [{"type": "encrypted_content", "encrypted_content": "Ready."}]},
        {"type": "not_invented_yet"},
    ]);
    let expected = [
        "user | Go.\na.txt\nhi",
        r#"assistant | m=ask{"a":1}"#,
        "tool | m | 42",
        r#"assistant | And: | 1=crew__hire{} | 2=patch{"input":"+x"} | 3=shell{"commands":["ls"]}"#,
        "tool | 1 | [A file is left out here, because this model cannot read it.]",
        "tool | 2 | done",
        r#"tool | 3 | {"stdout":"a"}"#,
        "system | The time is noon.",
        "user | Ready.",
    ];
    assert_eq!(outline(Responses, input), expected);
    assert!(refusal(Responses, json!({"input": [{"type": "not_invented_yet"}]})).contains("no message"));
}

#[test]
fn every_block_is_translated_or_skipped() {
    let found = json!([{"type": "web_search_result", "title": "T", "encrypted_content": "x"}]);
    let pdf = json!({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}});
    let messages = json!([
        {"role": "user", "content": "Forgotten."},
        {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}, {"type": "text", "text": "Yes."}]},
        {"role": "user", "content": [{"type": "search_result", "title": "T", "source": "S", "content": [{"text": "C"}]}]},
        {"role": "system", "content": "Expired.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [
            {"type": "redacted_thinking", "data": "x"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
            {"type": "fallback", "to": {}},
            {"type": "thinking", "thinking": "Hm."},
            {"type": "tool_use", "id": "1", "name": "Read", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "text", "text": "Well?"}, {"type": "tool_result", "tool_use_id": "1", "content": [pdf]}]},
        {"role": "system", "content": "Current.", "clear_at": "next_user_message"},
    ]);
    let expected = [
        "user | So far.",
        "assistant | Yes.",
        "user | T\nS\nC",
        "assistant | s=web_search{}",
        r#"tool | s | [{"type":"web_search_result","title":"T"}]"#,
        "assistant | Hm. | 1=Read{}",
        "tool | 1 | [A file is left out here, because this model cannot read it.]",
        "user | Well?",
        "system | Current.",
    ];
    assert_eq!(outline(Messages, messages), expected);
    assert!(refusal(Messages, json!({"messages": [{"role": "user", "content": [pdf]}]})).contains("document"));
}

#[test]
fn chats_older_and_newer_calls_are_translated() {
    let messages = json!([
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "1"},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "g", "input": "x"}}]},
        {"role": "assistant", "refusal": "No."},
    ]);
    let expected = ["assistant | =f{}", "tool | 1", r#"assistant | c=g{"input":"x"}"#, "assistant | No."];
    assert_eq!(outline(Chat, messages), expected);
}

#[test]
fn a_billing_line_leaves_every_system_text() {
    let billed = "x-anthropic-billing-header: cch=1f3;\nBe brief.";
    let ask = json!({"role": "user", "content": "hi"});
    let (whole, line) =
        (json!({"role": "system", "content": billed}), json!({"role": "developer", "content": &billed[..30]}));
    for (api, fields) in [
        (Chat, json!({"messages": [line, whole, ask]})),
        (Responses, json!({"instructions": billed})),
        (Responses, json!({"input": [line, whole, ask]})),
        (Messages, json!({"system": billed})),
        (Messages, json!({"system": [{"type": "text", "text": billed}]})),
    ] {
        assert_eq!(outline_of(api, fields), ["system | Be brief.", "user | hi"]);
    }
    assert_eq!(outline(Chat, json!([{"role": "user", "content": billed}])), [format!("user | {billed}")]);
}

#[test]
fn the_billing_rule_is_the_same_before_and_after_decoding() {
    let mut rng = fastrand::Rng::with_seed(0);
    let decode = |json: &str| serde_json::from_str::<String>(&format!("\"{json}\"")).unwrap();
    for _ in 0..2000 {
        let pieces = ["x-anthropic-billing-header", r"\\", r"\n", r"\u000A", r"\r", "n", "é", r#"\""#];
        let json: String = (0..6).map(|_| rng.choice(pieces).unwrap()).collect();
        assert_eq!(decode(without_billing_line_escaped(&json)), without_billing_line(&decode(&json)), "{json}");
    }
}

#[test]
fn every_spelling_of_reasoning_reaches_the_template_or_the_sampler() {
    let (low, off) = (json!({"reasoning_effort": "low", "enable_thinking": true}), json!({"enable_thinking": false}));
    for (fields, variables, budget) in [
        (json!({}), json!({}), None),
        (json!({"reasoning_effort": "low", "thinking_token_budget": 5}), low.clone(), Some(5)),
        (json!({"reasoning": {"effort": "low", "max_tokens": 0}}), low.clone(), Some(0)),
        (
            json!({"output_config": {"effort": "low"}, "thinking": {"type": "enabled", "budget_tokens": 9}}),
            low,
            Some(9),
        ),
        (json!({"reasoning_effort": "none"}), json!({"reasoning_effort": "none", "enable_thinking": false}), None),
        (json!({"thinking": {"type": "disabled"}, "thinking_token_budget": -1}), off.clone(), None),
        (json!({"thinking": {"type": "adaptive"}, "chat_template_kwargs": off}), off, None),
    ] {
        for api in [Chat, Responses, Messages] {
            assert_eq!(json!(conversation(api, fields.clone()).variables), variables, "{fields}");
            assert_eq!(parse(api, fields.clone()).0.options.thinking_budget, budget, "{fields}");
        }
    }
}

#[test]
fn a_later_item_changes_the_effort_and_the_form() {
    let update = json!({"type": "configuration_update", "reasoning": {"effort": "high"}, "text": {"format": {"type": "json_object"}}});
    let fields = json!({"reasoning": {"effort": "low"}, "input": [{"role": "user", "content": "hi"}, update]});
    assert_eq!(conversation(Responses, fields.clone()).variables["reasoning_effort"], "high");
    assert_eq!(parse(Responses, fields).0.options.structure.unwrap().grammar, Grammar::Json(json!({"type": "object"})));
}
