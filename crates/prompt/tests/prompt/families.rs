//! Each family's way of writing reasoning and calls, on a vocabulary in which its markers are special tokens.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{LazyLock, Mutex};

use kvloom_api::{Function, Output, Tools};
use kvloom_prompt::{Detokenizer, PromptFormat, Reasoning};
use serde_json::{Value, json};

use crate::grammars::fits;
use crate::{FILES, arguments, conversation, folder, load, sorted};

const SPECIAL: &str = "<|tool_call|> <|/tool_call|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> \
    <|channel> <channel|> <|tool_response> <|tool_call_start|> <|tool_call_end|> <|start|> <|channel|> <|message|> \
    <|constrain|> <|end|> <|call|> <|return|> <|other|>";

/// An ordinary token, which larger vocabularies have.
const ESCAPE: &str = r"\u";

static TOKENIZER: LazyLock<String> = LazyLock::new(|| {
    let mut tokenizer: Value = serde_json::from_str(&fs::read_to_string(&FILES.tokenizer).unwrap()).unwrap();
    let (first, added) = (tokenizer["model"]["vocab"].as_object().unwrap().len(), &mut tokenizer["added_tokens"]);
    for (id, content) in (first..).zip(SPECIAL.split(' ').chain([ESCAPE])) {
        let mut token = added[0].clone();
        (token["id"], token["content"]) = (id.into(), content.into());
        token["special"] = (content != ESCAPE).into();
        added.as_array_mut().unwrap().push(token);
    }
    tokenizer.to_string()
});

/// A model whose template has `signs`, lists tools and shows only the content of messages.
pub(crate) fn family(signs: &'static str) -> &'static PromptFormat {
    // Loading one takes longer than most tests.
    static LOADED: Mutex<BTreeMap<&str, &PromptFormat>> = Mutex::new(BTreeMap::new());
    let template =
        format!("{{# {signs} #}}{{{{ tools or '' }}}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
    LOADED.lock().unwrap().entry(signs).or_insert_with(|| Box::leak(with_template(&template).into()))
}

pub(crate) fn with_template(template: &str) -> PromptFormat {
    let files =
        [("chat_template.jinja", template), ("tokenizer.json", &TOKENIZER), ("config.json", r#"{"eos_token_id": 2}"#)];
    load(&folder(&files)).unwrap()
}

fn tools() -> Tools {
    let place = json!({"type": "object", "properties": {"zip": {"type": "string"}}, "additionalProperties": false});
    let properties = json!({
        "city": {"type": "string"},
        "days": {"type": "integer", "maximum": 9},
        "exact": {"type": "boolean"},
        "near": {"type": "array", "items": {"$ref": "#/$defs/place"}},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
    });
    let parameters = json!({"$defs": {"place": place}, "properties": properties, "required": ["city"], "additionalProperties": false});
    let none = json!({"properties": {}, "additionalProperties": false});
    let functions = [("weather", parameters), ("now", none)].map(|(name, parameters)| Function {
        name: name.into(),
        parameters,
        strict: false,
    });
    Tools { functions: functions.into(), required: false, parallel: true }
}

/// The reasoning, the text and the calls of `reply`, which must be the same by token and by character.
#[track_caller]
fn sort(format: &PromptFormat, reasoning: Reasoning, reply: &str) -> Value {
    let (sorter, tokenizer) = (format.sorter(Some(&tools()), reasoning), format.tokenizer());
    let mut detokenizer = Detokenizer::new(true).keeping(sorter.marker_ids());
    let tokens: Vec<_> =
        tokenizer.encode(reply, false).unwrap().iter().map(|&id| detokenizer.push(tokenizer, id)).collect();
    let characters = tokens.concat().chars().map(String::from).collect();
    let [by_token, by_character] = [tokens, characters].map(|pieces: Vec<String>| {
        let output = sorted(sorter.clone(), pieces.iter().map(String::as_str));
        let calls: Vec<_> = output.calls.iter().map(|call| json!([call.name, arguments(&call.arguments)])).collect();
        json!([output.reasoning, output.text, calls])
    });
    assert_eq!(by_token, by_character);
    by_token
}

const JSON: &str = r#"{"city": "12", "days": 3, "exact": true, "near": [{"zip": "é"}], "unit": "C"}"#;
const OBJECTS: &str = r#"[{"name": "weather", "arguments": @}, {"name": "now", "arguments": {}}]"#;

/// The signs of each family's template, and its way to call `weather` with [`JSON`] and then, if it can, `now`.
fn samples() -> Vec<(&'static str, String)> {
    let samples = [
        (
            "<tool_call>",
            "<tool_call>\n{\"name\": \"weather\", \"arguments\": @}\n</tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
        ),
        ("<|tool_call|>", &format!("<|tool_call|>{OBJECTS}")),
        ("<|/tool|>", &format!("<|tool_call|>{OBJECTS}<|/tool_call|>")),
        ("functools[", &format!("functools{OBJECTS}")),
        ("[TOOL_CALLS]", &format!("[TOOL_CALLS]{OBJECTS}")),
        ("[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]weather[ARGS]@[TOOL_CALLS]now[ARGS]{}"),
        ("ipython", r#"{"name": "weather", "parameters": @}"#),
        ("<|channel|>", " to=functions.weather<|channel|>commentary json<|message|>@"),
        (
            "<|tool_list_start|>",
            r#"<|tool_call_start|>[weather(city="12", days=3, exact=True, near=[{"zip": "é"}], unit="C"), now()]<|tool_call_end|>"#,
        ),
        (
            "<|tool_call>",
            "<|tool_call>call:weather{city:<|\"|>12<|\"|>,days:3,exact:true,near:[{zip:<|\"|>é<|\"|>}],unit:<|\"|>C<|\"|>}\
             <tool_call|><|tool_call>call:now{}<tool_call|>",
        ),
        (
            "<tool_call> <parameter=",
            "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n\
             <parameter=exact>\ntrue\n</parameter>\n<parameter=near>\n[{\"zip\": \"é\"}]\n</parameter>\n\
             <parameter=unit>\nC\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        ),
    ];
    samples.map(|(signs, reply)| (signs, reply.replace('@', JSON))).into()
}

/// `calls` as an assistant's earlier message is rendered.
fn written(format: &PromptFormat, calls: &Value) -> String {
    let call = |call: &Value| json!({"function": {"name": call[0], "arguments": call[1]}});
    let calls: Vec<_> = calls.as_array().unwrap().iter().map(call).collect();
    format.render(conversation(json!([{"role": "assistant", "content": "", "tool_calls": calls}]))).unwrap().text
}

#[test]
fn each_family_reads_writes_and_forces_the_same_calls() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (signs, reply) in samples() {
        let format = family(signs);
        let mut calls = vec![json!(["weather", serde_json::from_str::<Value>(JSON).unwrap()])];
        calls.extend(reply.contains("now").then(|| json!(["now", {}])));
        assert_eq!(sort(format, Reasoning::Never, &reply), json!(["", "", calls]), "{signs}");
        assert_eq!(written(format, &json!(calls)), reply);

        let grammar = format.calls_only(&tools()).unwrap();
        assert!(fits(format, &grammar, &reply), "{signs}");
        for (good, bad) in [("3", "30"), ("days", "weeks"), ("rue", "ree"), ("zip", "zap"), ("weather", "wether")] {
            assert!(!fits(format, &grammar, &reply.replace(good, bad)), "{signs} allows {bad}");
        }
        assert!(!fits(format, &grammar, &written(format, &json!([["weather", {"days": 3}]]))), "{signs}");
        assert!(!fits(format, &grammar, &written(format, &json!([["weather", {"city": "", "unit": "K"}]]))), "{signs}");

        for _ in 0..8 {
            let pieces =
                ["\"", "'", "\\", "\n", " ", "é", "<", "}", ")]", ", ", "1", "true", "\\n", "</tool_call>", "a"];
            let city: String = (0..rng.usize(..150)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            let calls = json!([["weather", {"city": city, "days": rng.i8(..9)}]]);
            let reply = written(format, &calls);
            assert_eq!(sort(format, Reasoning::Never, &reply), json!(["", "", calls]), "{reply}");
        }
        let quoting = written(format, &json!([["weather", {"city": "a \"b\"\n<c>", "exact": false}]]));
        assert!(fits(format, &grammar, &quoting), "{quoting}");
    }
}

#[test]
fn reasoning_and_text_are_kept_apart_from_calls() {
    let now = json!([["now", {}]]);
    let (qwen, gemma) = ("<tool_call> <parameter= </think>", "<|tool_call> <channel|>");
    for (signs, prompt, reply, calls) in [
        (qwen, "<think>\n", "Hm.\n</think>\n\nSo.\n\n<tool_call>\n<function=now>\n</function>\n</tool_call>", &now),
        (qwen, "<think>\n", "Hm.\n<tool_call>\n<function=now>\n</function>\n</tool_call>So.", &now),
        (gemma, "", "<|channel>thought\nHm.\n<channel|>So.<|other|><|tool_call>call:now{}<tool_call|>", &now),
        (gemma, "<|channel>thought\n", "Hm.<channel|>So.", &json!([])),
        ("[ARGS] [/THINK]", "", "[THINK]Hm.[/THINK]So.[TOOL_CALLS]now[ARGS]{}", &now),
        ("<|tool_list_start|> </think>", "", "<think>Hm.</think><|tool_call_start|>[now()]<|tool_call_end|>So.", &now),
        ("</think> <response></response>", "", "<think>Hm.</think><response>So.</response>", &json!([])),
        (
            "<|channel|>",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.",
            &json!([]),
        ),
        (
            "<|channel|>",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>\
             <|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            &now,
        ),
    ] {
        let format = family(signs);
        assert_eq!(sort(format, format.reasoning(prompt), reply), json!(["Hm.", "So.", calls]), "{reply}");
    }
}

#[test]
fn calls_are_read_in_the_spellings_that_models_stray_into() {
    let call = json!([["weather", {"city": "it's", "exact": false, "unit": null}]]);
    for (signs, reply) in [
        (
            "<|tool_list_start|>",
            r"<|tool_call_start|>[weather(city='it\'s', exact=False, unit=None,)]<|tool_call_end|>",
        ),
        (
            "<|tool_call|>",
            r#"<tool_call>[{"arguments": {"city": "it's", "exact": false, "unit": null}, "name": "weather"}]"#,
        ),
        ("<|tool_call|>", r#" [{"arguments": {"city": "it's", "exact": false, "unit": null}, "name": "weather"}]"#),
        (
            "<tool_call>",
            r#"<tool_call>{"name": "weather", "arguments": "{\"city\": \"it's\", \"exact\": false, \"unit\": null}"}"#,
        ),
        (
            "<parameter=",
            "<tool_call><function=weather><parameter=city>it's</parameter><parameter=exact>False</parameter>\
             <parameter=unit>None</parameter></function></tool_call>",
        ),
    ] {
        assert_eq!(sort(family(signs), Reasoning::Never, reply), json!(["", "", call]), "{reply}");
    }
}

#[test]
fn a_long_argument_is_sent_as_it_is_written() {
    let line = "a \"b\" <c>\n";
    for (signs, _) in samples() {
        let format = family(signs);
        let reply = written(format, &json!([["weather", {"city": line.repeat(300)}]]));
        let reasoning = format.reasoning("<|start|>assistant");
        let (mut sorter, mut output) = (format.sorter(Some(&tools()), reasoning), Output::default());
        reply[..reply.len() / 2].split_inclusive(' ').for_each(|piece| sorter.push(piece, false, &mut output));
        assert_eq!(output.calls[0].name.as_deref(), Some("weather"), "{signs}");
        let sent: String = output.calls.iter().map(|delta| &*delta.arguments).collect();
        assert!(json!({"city": line.repeat(300)}).to_string().starts_with(&sent), "{signs}: {sent}");
        assert!(sent.matches("<c>").count() > 140 && output.calls.len() > 100, "{signs}: {sent}");
    }
}

#[test]
fn wherever_a_call_is_cut_off_its_markup_is_not_text() {
    let whole = serde_json::from_str::<Value>(JSON).unwrap().to_string();
    for (signs, reply) in samples() {
        let format = family(signs);
        for required in [true, false] {
            let sorter = format.sorter(Some(&Tools { required, ..tools() }), format.reasoning("<|start|>assistant"));
            // The first few characters of an unforced call could be anything.
            for (cut, _) in reply.char_indices().skip(if required { 0 } else { 9 }) {
                let output = sorted(sorter.clone(), reply[..cut].split_inclusive(' '));
                assert_eq!(output.text, "", "{}", &reply[..cut]);
                assert!(output.calls.first().is_none_or(|call| whole.starts_with(&call.arguments)), "{output:?}");
                assert!(!output.calls.is_empty() || !reply[..cut].contains("12"), "{}", &reply[..cut]);
            }
        }
    }
}

#[test]
fn a_forced_call_is_spelled_as_the_template_will_spell_it() {
    let each = |argument: &str| format!("{{% for k, v in c.function.arguments.items() %}}{argument}{{% endfor %}}");
    let python =
        each(r#"{{ k }}={{ "'" + v | replace("'", "\\'") + "'" if v is string else v }}{{ ', ' if not loop.last }}"#);
    let xml = each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n");
    for (call, other) in [
        (
            format!("<|tool_call_start|>[{{{{ c.function.name }}}}({python})]<|tool_call_end|>"),
            ("'it\\'s'", "\"it's\""),
        ),
        (
            format!("<tool_call>\n<function={{{{ c.function.name }}}}>\n{xml}</function>\n</tool_call>"),
            ("True", "true"),
        ),
        ("[TOOL_CALLS] [{{ c.function | tojson }}]".into(), ("] [", "][")),
    ] {
        let format = &with_template(&format!(
            "{{% for m in messages %}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
        ));
        let calls = json!([["weather", {"city": "it's", "exact": true, "unit": null}]]);
        let (reply, grammar) = (written(format, &calls), format.calls_only(&tools()).unwrap());
        assert!(fits(format, &grammar, &reply), "{reply}");
        assert!(!fits(format, &grammar, &reply.replace(other.0, other.1)), "{reply}");
        assert_eq!(sort(format, Reasoning::Never, &reply), json!(["", "", calls]));
    }
}

#[test]
fn a_call_ends_the_reply_where_the_format_says_so() {
    for (signs, token, ends) in [
        ("<|channel|>", "<|call|>", true),
        ("<|channel|>", "<|end|>", false),
        ("<|tool_call>", "<|tool_response>", true),
    ] {
        let format = family(signs);
        assert_eq!(format.eos_ids().contains(&format.tokenizer().token_id(token).unwrap()), ends, "{token}");
    }
}
