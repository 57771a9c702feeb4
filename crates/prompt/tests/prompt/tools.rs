use kvloom_api::Tools;
use kvloom_prompt::{PromptFormat, Reasoning};
use serde_json::{Value, json};

use crate::grammars::fits;
use crate::{SMOL, arguments, conversation, folder, load, one_tool, sorted};

fn tools() -> Tools {
    one_tool(json!({"properties": {"x": {"type": "string"}}, "required": ["x"], "additionalProperties": false}))
}

fn with_template(template: &str) -> PromptFormat {
    load(&folder(&[("chat_template.jinja", template)])).unwrap()
}

/// `expected` is the reasoning, the text and each call's arguments, however the reply is cut into pieces.
#[track_caller]
fn check(template: &str, reply: &str, expected: Value) {
    let (format, mut rng) = (with_template(template), fastrand::Rng::with_seed(0));
    for longest in [1, 2, 5, 9, 1000] {
        let mut rest = reply;
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..=longest)));
            Some(piece).filter(|piece| !piece.is_empty())
        });
        let output = sorted(format.sorter(Some(&tools()), format.reasoning(template)), pieces);
        let calls: Vec<_> = output.calls.iter().map(|call| arguments(&call.arguments)).collect();
        assert_eq!(json!([output.reasoning, output.text, calls]), expected, "in pieces up to {longest}");
    }
}

#[test]
fn tagged_calls_and_reasoning_are_sorted_out() {
    let qwen = "<tool_call> </think>.";
    let call = |x: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"x\": \"{x}\"}}}}\n</tool_call>");
    let reply = format!("<think>\nHm <t.\n</think>\n\nSo é.\n{}\n{}", call("1"), call("</tool_call>"));
    check(qwen, &reply, json!(["Hm <t.", "So é.", [{"x": "1"}, {"x": "</tool_call>"}]]));
    check(qwen, call("1").trim_end_matches("</tool_call>"), json!(["", "", [{"x": "1"}]]));
    check(qwen, "<think>cut sho", json!(["cut sho", "", []]));
    check("</think> <think>\n", "Hm.</think>So.", json!(["Hm.", "So.", []]));
    check("plain", "<think>a</think>", json!(["", "<think>a</think>", []]));
}

#[test]
fn what_is_no_call_stays_text() {
    for template in ["<tool_call> </think>.", "ipython", "[TOOL_CALLS]"] {
        for reply in [
            " <thin a <tool_ b \n",
            "a <tool_call> {\"name\": \"g\"} </tool_call> b",
            "The tag <tool_call> starts a call, as 1 <",
            "{\"name\": \"Ali",
            " {\"answer\": 4} ",
            "[1] is a citation",
        ] {
            check(template, reply, json!(["", reply, []]));
        }
    }
}

#[test]
fn a_call_that_goes_wrong_after_its_name_brings_what_the_model_wrote() {
    for (rest, expected) in [
        ("3}", json!("3}")),
        (r#"{"x": nonsense}}"#, json!(r#"{"x": nonsense}}"#)),
        (r#"{"x": "1" "y"}}"#, json!(r#"{"x":"1" "y"}}"#)),
        (r#"{"x": "1"}"#, json!({"x": "1"})),
    ] {
        let reply = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\":{rest}\n</tool_call>So.");
        check("<tool_call>", &reply, json!(["", "So.", [expected]]));
    }
}

#[test]
fn a_character_in_two_escapes_is_sent_whole() {
    let reply = r#"<tool_call>{"name": "f", "arguments": {"x": "\ud83d\ude00\u00e9"}}</tool_call>"#;
    check("<tool_call>", reply, json!(["", "", [{"x": "😀é"}]]));
}

#[test]
fn llama_and_mistral_reply_with_bare_json() {
    check("ipython", r#"{"name": "f", "parameters": {"x": "1"}}"#, json!(["", "", [{"x": "1"}]]));
    let list = r#" [{"name": "f", "arguments": {"x": "1"}}, {"name": "f"}]"#;
    check("[TOOL_CALLS]", list, json!(["", "", [{"x": "1"}, {}]]));
}

#[test]
fn a_forced_call_is_written_as_the_model_writes_one() {
    let call = |key: &str, x: &str| format!(r#"{{"name": "f", "{key}": {{"x": {x}}}}}"#);
    for (template, form, key) in [
        ("<tool_call>", "<tool_call>\n@\n</tool_call>\n<tool_call>\n@\n</tool_call>", "arguments"),
        ("ipython", "@", "parameters"),
        ("[TOOL_CALLS]", "[TOOL_CALLS][@, @]", "arguments"),
    ] {
        let grammar = with_template(template).calls_only(&tools()).unwrap();
        assert!(fits(&SMOL, &grammar, &form.replace('@', &call(key, "\"a\""))), "{template}");
        assert!(!fits(&SMOL, &grammar, &form.replace('@', &call(key, "1"))), "{template}");
    }
}

#[test]
fn a_template_without_tools_is_given_them_as_text() {
    let mut chat = conversation(json!([
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "sunny"},
    ]));
    chat.variables.insert("tools".into(), json!([{"function": {"name": "f"}}]));
    let text = SMOL.render(chat).unwrap().text;
    for part in [
        "system\nYou can call these functions:\n{\"name\":\"f\"}\n",
        "assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>",
        "user\n<tool_response>\nsunny\n</tool_response>",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(SMOL.reasoning(&text), Reasoning::Never);
}
