use kvloom_api::{CallDelta, Output};
use serde_json::{Value, json};

use crate::conversation;
use crate::families::with_template;

/// Shows reasoning only after the user's last message.
const TEMPLATE: &str = "{{ tools or '' }}{% for m in messages %}[{{ m.role }}]\
    {{ '(' + m.reasoning + ')' if m.reasoning and not messages[loop.index0:] | selectattr('role', 'eq', 'user') | list }}\
    {{ m.content }}{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}";

fn next(messages: Value, arguments: Option<&str>) -> Vec<String> {
    let call = arguments.map(|arguments| CallDelta { index: 0, name: Some("f".into()), arguments: arguments.into() });
    let reply = Output { reasoning: "hm".into(), text: "so".into(), calls: Vec::from_iter(call), ..Output::default() };
    let prompts = with_template(TEMPLATE).next_prompts(&conversation(messages), &reply, |call| format!("#{call}"));
    prompts.into_iter().map(|prompt| prompt.text).collect()
}

#[test]
fn the_next_prompt_is_foreseen_up_to_the_clients_message() {
    let user = json!({"role": "user", "content": "hi"});
    assert_eq!(next(json!([user]), None), ["[user]hi[assistant]so[user]"]);
    assert_eq!(
        next(json!([user]), Some(r#"{"x":1.50}"#)),
        [r#"[user]hi[assistant]so#0{"x": 1.5}[tool]"#, r#"[user]hi[assistant](hm)so#0{"x": 1.5}[tool]"#]
    );
    assert!(next(json!([user]), Some(r#"{"x":"#)).is_empty());
}

#[test]
fn earlier_turns_show_whether_reasoning_comes_back() {
    let after = |earlier: Value| next(json!([earlier]), Some("{}"));
    assert_eq!(after(json!({"role": "assistant", "content": "a"})), ["[assistant]a[assistant]so#0{}[tool]"]);
    let reasoned = json!({"role": "assistant", "content": "a", "reasoning": "r"});
    assert_eq!(after(reasoned), ["[assistant](r)a[assistant](hm)so#0{}[tool]"]);
}
