//! Reasoning before a grammar, budgets, and a forced call's tokens, with scripted logits in place of a model.

use std::sync::LazyLock;

use kvloom_api::{Grammar, Tools};
use kvloom_prompt::{Forms, PromptFormat, Steering};
use serde_json::{Value, json};

use crate::families::{family, with_template};
use crate::{SMOL, conversation, one_tool};

const VOCABULARY: u32 = 49_200;
const CALL: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";

static THINK: LazyLock<&PromptFormat> = LazyLock::new(|| family("<tool_call> </think>"));

/// The tokens that `steering` lets a greedy model write. `logits` is given those so far.
fn generate(format: &PromptFormat, mut steering: Steering, mut logits: impl FnMut(&[u32]) -> Vec<f32>) -> Vec<u32> {
    let mut tokens = Vec::new();
    while tokens.len() < 200 {
        let mut logits = logits(&tokens);
        steering.restrict(&mut logits).unwrap();
        let (best, _) = (0..).zip(&logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        let token = steering.amend(best, &logits);
        if format.eos_ids().contains(&token) {
            return tokens;
        }
        steering.accept(token);
        tokens.push(token);
    }
    panic!("no end to {:?}", format.tokenizer().decode(&tokens, false));
}

/// The reply of a model that would write `wish`, and otherwise ends as soon as it can.
fn reply(format: &PromptFormat, prompt: &str, forms: &[&str], budget: Option<usize>, wish: &str) -> String {
    let no_arguments = one_tool(json!({"additionalProperties": false}));
    let forms = Forms {
        answer: forms.contains(&"answer").then(|| format.compile(&Grammar::Choice(vec!["yes".into()])).unwrap()),
        calls: forms.contains(&"calls").then(|| format.compile_calls(&no_arguments).unwrap().1),
        spelling: forms.contains(&"spelling").then(|| format.compile_spelling(&no_arguments).unwrap().unwrap()),
    };
    let steering = format.steering(&forms, format.reasoning_before_grammar(prompt, true), budget).unwrap();
    let wish = format.tokenizer().encode(wish, false).unwrap();
    let tokens = generate(format, steering, |tokens| {
        let mut logits = vec![0.0; VOCABULARY as usize];
        logits[format.tokenizer().token_id("yes").unwrap() as usize] = 1.0;
        logits[format.eos_ids()[0] as usize] = 2.0;
        wish.strip_prefix(tokens).and_then(<[_]>::first).into_iter().for_each(|&next| logits[next as usize] = 3.0);
        logits
    });
    format.tokenizer().decode(&tokens, false)
}

#[test]
fn a_model_may_reason_before_its_grammar_or_not() {
    let (think, ministral, harmony) = (*THINK, family("[ARGS] [/THINK]"), family("<|channel|>"));
    for (format, prompt, forms, wish) in [
        (think, "", &["answer"][..], "<think>\nNo, yes.\n</think>\n\nyes"),
        (think, "", &["answer"], "yes"),
        (think, "<think>\n", &["answer"], "Hm.\n</think>\nyes"),
        (think, "", &["calls"], &format!("<think>\nHm.\n</think>\n\n{CALL}")),
        (think, "", &["calls"], CALL),
        (think, "", &["answer", "calls"], CALL),
        (think, "", &["answer", "calls"], "<think>\nHm.\n</think>\n\nyes"),
        (ministral, "", &["calls"], "[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{}"),
        (harmony, "<|start|>assistant", &["answer"], "<|channel|>final<|message|>yes"),
        (
            harmony,
            "<|start|>assistant",
            &["answer", "calls"],
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}",
        ),
    ] {
        assert_eq!(reply(format, prompt, forms, None, wish), wish);
    }
}

#[test]
fn reasoning_is_no_way_out_of_a_grammar() {
    let answer = |prompt, wish| reply(&THINK, prompt, &["answer"], Some(8), wish);
    assert_eq!(answer("<think>\n", "Hm.\n</think>\n\nno"), "Hm.\n</think>\n\nyes");
    assert_eq!(answer("<think>\n", "Hm</think><b>"), "Hm</think>yes");
    assert_eq!(answer("<think>\n", "So"), "Soyesyesyesyesyesyesyes\n</think>yes");
    assert_eq!(answer("<think>\n\n</think>\n", "<think>Hm.</think>yes"), "yes");
}

#[test]
fn a_budget_closes_the_reasoning_and_nothing_else() {
    let free = |prompt, budget, wish| reply(&THINK, prompt, &[], Some(budget), wish);
    assert_eq!(free("", 2, "\n<think> one two three"), "\n<think> one two\n</think>");
    assert_eq!(free("<think>\n", 0, "one"), "\n</think>");
    assert_eq!(free("<think>\n", 9, "one</think> two three four five six"), "one</think> two three four five six");
    assert_eq!(free("", 2, "one two three <think> a b c"), "one two three <think> a b c");
    let harmony =
        reply(family("<|channel|>"), "<|start|>assistant", &[], Some(1), "<|channel|>analysis<|message|>one two");
    assert!(harmony.starts_with("<|channel|>analysis<|message|>one<|end|><|start|>assistant"), "{harmony}");
}

#[test]
fn an_unforced_call_is_held_to_the_templates_spelling_and_nothing_else_is() {
    let call = |name: &str| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"b\": [1, 2], \"a\": \"x\"}}}}\n</tool_call>")
    };
    let spaced = call("f").replace("[1, 2]", "[1,2 ]");
    for wish in [
        format!("So.\n{}\n{} Done.", call("f"), call("f")),
        "Write <tool_call> and then {\"name\":1}.".into(),
        format!("<think>{spaced}</think>Hm."),
    ] {
        assert_eq!(reply(&THINK, "", &["spelling"], None, &wish), wish);
    }
    let (tokenizer, forms) = (
        THINK.tokenizer(),
        Forms { spelling: THINK.compile_spelling(&one_tool(json!({}))).unwrap(), ..Forms::default() },
    );
    for (start, stray) in [
        ("<tool_call>", "{\""),
        ("<tool_call>\n{\"name\": \"", "unknown"),
        ("<think>Hm.</think><tool_call>\n{\"name\": \"f\", \"arguments\":", " \""),
        (&format!("{}\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {{", call("f")), "\n"),
    ] {
        let mut steering = THINK.steering(&forms, THINK.reasoning(""), None).unwrap();
        for token in tokenizer.encode(start, false).unwrap() {
            steering.restrict(&mut vec![0.0; VOCABULARY as usize]).unwrap();
            steering.accept(token);
        }
        let (stray, mut logits) = (tokenizer.encode(stray, false).unwrap()[0], vec![0.0; VOCABULARY as usize]);
        steering.restrict(&mut logits).unwrap();
        assert!(logits[stray as usize] < 0.0 || steering.amend(stray, &logits) != stray, "{start}");
    }
}

#[test]
fn effort_reaches_the_template_or_else_the_budget() {
    let reads = with_template("{{ reasoning_effort }}{# 'xhigh' #}");
    let granite = with_template("{{ thinking }}{# </think> <response></response> #}");
    for (format, effort, rendered, budget) in [
        (&reads, "medium", "medium", None),
        (&reads, "minimal", "low", None),
        (&reads, "xhigh", "xhigh", None),
        (&reads, "none", "low", Some(0)),
        (&granite, "low", "True", Some(1024)),
        (&granite, "high", "True", None),
    ] {
        let mut chat = conversation(json!([{"role": "user", "content": ""}]));
        chat.variables.extend([("reasoning_effort".into(), effort.into()), ("enable_thinking".into(), true.into())]);
        assert_eq!((format.effort_budget(&chat), &*format.render(chat).unwrap().text), (budget, rendered), "{effort}");
    }
}

fn forced(format: &PromptFormat, parameters: Value) -> Steering {
    let tools = Tools { required: true, parallel: false, ..one_tool(parameters) };
    let forms = Forms { calls: Some(format.compile_calls(&tools).unwrap().1), ..Forms::default() };
    format.steering(&forms, format.reasoning(""), None).unwrap()
}

#[test]
fn a_forced_call_has_the_tokens_that_its_text_will_get_whatever_the_model_prefers() {
    let mut rng = fastrand::Rng::with_seed(0);
    let text = json!({"type": "string", "maxLength": 40});
    let properties = json!({"international": text, "n": {"enum": [1, 250]}, "on": {"type": "boolean"}, "path": text});
    let parameters =
        json!({"properties": properties, "required": ["international", "path"], "additionalProperties": false});
    for signs in ["<tool_call>", "<parameter=", "<|tool_list_start|>", "<|tool_call>", "[ARGS]"] {
        let format = family(signs);
        let tokenizer = format.tokenizer();
        // Short tokens are the likeliest to join their neighbours.
        let is_short = |token| tokenizer.token_bytes(token).is_ascii() && tokenizer.token_bytes(token).len() < 3;
        let bias: Vec<f32> = (0..VOCABULARY).map(|token| if is_short(token) { 1.0 } else { 0.0 }).collect();
        for _ in 0..3 {
            let steering = forced(format, parameters.clone());
            let tokens = generate(format, steering, |_| bias.iter().map(|bias| bias + rng.f32()).collect());
            let text = tokenizer.decode(&tokens, false);
            assert_eq!(tokenizer.encode(&text, false).unwrap(), tokens, "{text}");
        }
    }
}

#[test]
fn text_that_the_model_is_sure_of_is_kept_at_the_cost_of_the_cache() {
    let tokenizer = SMOL.tokenizer();
    let pieces =
        ["<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"", "th", "e", "\"}}\n</tool_call><|im_end|>"];
    let wish: Vec<_> = pieces.iter().flat_map(|piece| tokenizer.encode(piece, false).unwrap()).collect();
    let tokens = generate(&SMOL, forced(&SMOL, json!({"properties": {"x": {"type": "string"}}})), |tokens| {
        (0..VOCABULARY).map(|token| if token == wish[tokens.len()] { 9.0 } else { 0.0 }).collect()
    });
    assert_eq!(tokens, wish[..wish.len() - 1]);
}

#[test]
fn a_character_is_written_as_itself_unless_the_model_insists_on_its_escape() {
    let tokenizer = THINK.tokenizer();
    let call = |x: &str| {
        format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"x\": \"Z{x}\"}}}}\n</tool_call><|im_end|>")
    };
    let [escaped, plain] = [r"\u00fc", "ü"].map(|x| tokenizer.encode(&call(x), false).unwrap());
    for (gap, expected) in [(8.0, &plain), (12.0, &escaped)] {
        let tokens = generate(&THINK, forced(&THINK, json!({"properties": {"x": {"type": "string"}}})), |tokens| {
            let mut logits = vec![-20.0; VOCABULARY as usize];
            for (wish, logit) in [(&plain, -gap), (&escaped, 0.0)] {
                wish.strip_prefix(tokens).into_iter().for_each(|rest| logits[rest[0] as usize] = logit);
            }
            logits
        });
        assert_eq!(tokens, expected[..expected.len() - 1]);
    }
}
