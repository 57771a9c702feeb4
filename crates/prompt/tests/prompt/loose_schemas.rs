//! Forced calls to tools whose schemas say more than a grammar can.

use kvloom_api::{Grammar, Tools};
use serde_json::{Value, json};

use crate::families::family;
use crate::grammars::fits;
use crate::{SMOL, conversation, one_tool};

const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";

fn tools(x: Value) -> Tools {
    let pet = |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}, "age": {"type": "integer"}}});
    let (properties, definitions) =
        (json!({"x": x, "y": {"type": "integer"}}), json!({"Cat": pet("cat"), "Dog": pet("dog")}));
    Tools { required: true, ..one_tool(json!({"$defs": definitions, "properties": properties, "required": ["x"]})) }
}

fn pets() -> Value {
    json!({"oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}], "discriminator": {"propertyName": "kind"}})
}

#[test]
fn a_schema_is_enforced_as_far_as_it_can_be() {
    let cases = [
        (
            json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]}),
            json!("1.50"),
            json!({"x": "one"}),
        ),
        (json!({"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}), json!("aa"), json!({"x": "aaa"})),
        (pets(), json!({"kind": "dog", "age": 2}), json!({"x": {"age": 2}})),
        (json!({"type": "array", "items": [{"type": "integer"}], "required": true}), json!([1]), json!({"x": 1})),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), json!(3), json!({"x": "three"})),
        (json!({"$ref": "https://example.invalid/schema"}), json!(3), json!({"x": 3, "y": "z"})),
        (json!({"$ref": "#/$defs/Absent"}), json!(3), json!({"y": 3})),
        (json!({"type": "word"}), json!("w"), json!({"y": 3})),
    ];
    for signs in ["<tool_call>", "<parameter=", "<|tool_list_start|>", "<|tool_call>"] {
        let format = family(signs);
        let written = |arguments: &Value| {
            let calls = json!([{"function": {"name": "f", "arguments": arguments}}]);
            format
                .render(conversation(json!([{"role": "assistant", "content": "", "tool_calls": calls}])))
                .unwrap()
                .text
        };
        for (schema, good, bad) in &cases {
            let (grammar, _) = format.compile_calls(&tools(schema.clone())).unwrap();
            assert!(fits(format, &grammar, &written(&json!({"x": good}))), "{signs} {schema}");
            assert!(!fits(format, &grammar, &written(bad)), "{signs} {schema}");
        }
    }
}

#[test]
fn a_structured_output_takes_a_union_whose_tags_have_defaults() {
    let mut schema = tools(pets()).functions.remove(0).parameters;
    schema["type"] = "object".into();
    assert!(fits(&SMOL, &Grammar::Json(schema.clone()), r#"{"x": {"kind": "cat"}}"#));
    assert!(!fits(&SMOL, &Grammar::Json(schema), r#"{"x": {}}"#));
}

#[test]
fn a_refusal_names_the_cause_and_quotes_no_grammar() {
    let mut strict = tools(json!({"type": "string", "pattern": DECIMAL}));
    strict.functions[0].strict = true;
    let of_tools = ["<tool_call>", "<parameter="].map(|signs| family(signs).compile_calls(&strict).err());
    for error in of_tools.into_iter().chain([SMOL.compile(&Grammar::Regex(DECIMAL.into())).err()]) {
        let message = error.expect("it is refused").to_string();
        assert!(message.contains("look-ahead"), "{message}");
        assert!(
            !["start:", "%json", "x-guidance", " | ", "(?s:"].iter().any(|part| message.contains(part)),
            "{message}"
        );
    }
    assert!(SMOL.compile_calls(&strict).err().unwrap().to_string().contains("the tool `f`"));
}
