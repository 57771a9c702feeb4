use kvloom_api::Grammar::{self, Choice, Json, Regex, Rules};
use kvloom_prompt::PromptFormat;
use serde_json::json;

use crate::SMOL;

/// Whether a reply may be `text`, with an end token after it.
pub(crate) fn fits(format: &PromptFormat, grammar: &Grammar, text: &str) -> bool {
    let mut guide = format.compile(grammar).unwrap();
    format.tokenizer().encode(text, false).unwrap().into_iter().chain([format.eos_ids()[0]]).all(|token| {
        let mut logits = vec![0.0; 50_000];
        guide.restrict(&mut logits).unwrap();
        assert_eq!(logits[49_999], f32::NEG_INFINITY, "a token that only pads the vocabulary is allowed");
        guide.accept(token);
        logits[token as usize] == 0.0
    })
}

#[track_caller]
fn check(grammar: Grammar, good: &[&str], bad: &[&str]) {
    good.iter().for_each(|text| assert!(fits(&SMOL, &grammar, text), "{text:?} is refused"));
    bad.iter().for_each(|text| assert!(!fits(&SMOL, &grammar, text), "{text:?} is allowed"));
}

#[test]
fn each_kind_allows_its_texts_and_no_others() {
    let schema = json!({
        "$defs": {"n": {"type": "integer", "maximum": 20}}, "type": "object", "additionalProperties": false,
        "properties": {"n": {"$ref": "#/$defs/n"}, "s": {"type": "string"}}, "required": ["n"],
    });
    check(
        Json(schema),
        &[r#"{"n": 7}"#, r#"{"n": 7, "s": "é\n"}"#],
        &[r#"{"n": 21}"#, "{}", r#"{"n": 7"#, "{\"n\": 7, \"s\": \"<|im_end|>\"}"],
    );
    check(Regex(r"\d{2}/[a-c]+".into()), &["12/cab"], &["12/", "12/d", ""]);
    check(Choice(vec!["yes".into(), "yes \"sir\"".into()]), &["yes", "yes \"sir\""], &["ye", "no"]);
    check(Rules("start: \"(\" start? \")\"".into()), &["()", "(())"], &["(()"]);
}

#[test]
fn gbnf_is_understood() {
    let sums = "# sums\r\nroot ::= a-term (\r\n  [-+/] a-term\r\n)*\r\n\r\na-term ::= Num | \"(\" root \")\" # nested\nNum ::= [0-9]{1,2}";
    check(Rules(sums.into()), &["1+(22/3)", "4"], &["1+", "123", "(1"]);
    check(Rules(r#"root ::= "\"" [^"\\\x41]* "\"" ."#.into()), &["\"b c\"!"], &["\"A\"!", "\"b\""]);
}

#[test]
fn an_unusable_grammar_is_refused_with_its_cause() {
    let deep =
        (0..100).fold(json!({"type": "string"}), |inner, _| json!({"type": "array", "items": inner, "minItems": 9999}));
    for (grammar, cause) in [
        (Json(json!({"type": "word"})), "word"),
        (Json(json!({"$ref": "#/$defs/absent"})), "absent"),
        (Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (Json(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Json(json!({"allOf": [deep, {"type": "string"}]})), "nsatisfiable"),
        (Regex("(a".into()), "unclosed"),
        (Rules("root ::= absent".into()), "absent"),
        (Rules(format!("start: {}\"a\"{}", "(".repeat(100_000), ")".repeat(100_000))), "cannot be used"),
    ] {
        let message = SMOL.compile(&grammar).err().expect(cause).to_string();
        assert!(message.contains(cause) && message.len() < 400, "{message}");
    }
}

fn optional_strings(count: usize) -> serde_json::Value {
    let properties: serde_json::Value = (0..count).map(|n| (format!("p{n}"), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties})
}

#[test]
fn a_wide_object_works_up_to_the_limit_and_is_refused_past_it() {
    check(Json(optional_strings(600)), &[r#"{"p0": "a", "p7": "", "p599": "b"}"#], &[r#"{"p7": 1}"#]);
    let mut widest = optional_strings(5000);
    widest["required"] = (0..5000).map(|n| format!("p{n}")).collect();
    assert!(SMOL.compile(&Json(widest)).is_ok());
    let mut counted = optional_strings(300);
    counted["minProperties"] = 1.into();
    let in_rules = Rules(format!("start: %json {}", optional_strings(5001)));
    for grammar in [Json(optional_strings(5001)), Json(counted), in_rules] {
        let message = SMOL.compile(&grammar).err().unwrap().to_string();
        assert!(message.contains("may name at most"), "{message}");
    }
}

#[test]
fn large_grammars_fill_only_their_share_of_memory_and_give_it_back() {
    let format = PromptFormat::load(&crate::FILES).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let large = Choice((0..900).map(|_| (0..1000).map(|_| rng.alphanumeric()).collect()).collect());
    let held: Vec<_> = (0..200).map_while(|_| format.compile(&large).ok()).collect();
    assert!(!held.is_empty() && matches!(format.compile(&large), Err(kvloom_prompt::PromptError::GrammarsFull)));
    assert!(fits(&format, &Regex("a+".into()), "aa"));
    drop(held);
    assert!(format.compile(&large).is_ok());
}

#[test]
fn a_long_chain_of_definitions_works_up_to_the_limit_and_is_refused_past_it() {
    let rules = |name: &str, link: &str, count: usize| {
        let chain: String = (0..count).map(|n| format!("{name}{n}: {link}{name}{}\n", n + 1)).collect();
        Rules(format!("start: {name}0\n{chain}{name}{count}: \"x\""))
    };
    let references = |count: usize| {
        let definition = |n: usize| {
            (format!("a{n}"), json!({"type": "array", "items": {"$ref": format!("#/$defs/a{}", (n + 1) % count)}}))
        };
        Json(json!({"$ref": "#/$defs/a0", "$defs": (0..count).map(definition).collect::<serde_json::Map<_, _>>()}))
    };
    let chains =
        |count| [rules("a", "", count), rules("A", "", count), rules("A", "\"y\" | \"x\" ", count), references(count)];
    for grammar in chains(1990) {
        SMOL.compile(&grammar).unwrap();
    }
    for grammar in chains(60_000) {
        assert!(SMOL.compile(&grammar).err().unwrap().to_string().contains("at most 2000"));
    }
    let optional_parts = |count| SMOL.compile(&Rules(format!("start: A\nA: {}", "\"a\"? ".repeat(count))));
    assert!(optional_parts(100).is_ok() && optional_parts(100_000).err().unwrap().to_string().contains("at most 1000"));
}
