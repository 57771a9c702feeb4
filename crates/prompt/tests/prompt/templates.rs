use kvloom_api::Conversation;
use serde_json::{Value, json};

use crate::{conversation, folder, load};

fn render(template: Value, conversation: Conversation) -> Result<String, String> {
    let settings = json!({"chat_template": template, "bos_token": "<s>"}).to_string();
    load(&folder(&[("tokenizer_config.json", &settings)]))
        .unwrap()
        .render(conversation)
        .map(|marked| marked.text)
        .map_err(|e| e.to_string())
}

fn user(content: &str) -> Conversation {
    conversation(json!([{"role": "user", "content": content}]))
}

fn with(variables: Value) -> Conversation {
    Conversation { variables: serde_json::from_value(variables).unwrap(), ..user("hi") }
}

#[test]
fn blocks_are_trimmed_and_python_methods_work() {
    let template = "{{ bos_token }}\n  {% for m in messages %}\n{{ m.content.strip().upper() }}\n  {% endfor %}\n";
    assert_eq!(render(json!(template), user(" <a> ")).unwrap(), "<s>\n<A>\n");
}

#[test]
fn tojson_writes_as_python_does() {
    let tools = || with(json!({"tools": [{"zone": "<é>", "amount": [1, 2]}]}));
    assert_eq!(render(json!("{{ tools[0] | tojson }}"), tools()).unwrap(), r#"{"zone": "<é>", "amount": [1, 2]}"#);
    assert_eq!(render(json!("{{ tools[0].amount | tojson(indent=1) }}"), tools()).unwrap(), "[\n 1,\n 2\n]");
}

#[test]
fn a_list_of_templates_has_one_for_tools() {
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain {{ mood }}"}]);
    assert_eq!(render(list.clone(), with(json!({"mood": "calm"}))).unwrap(), "plain calm");
    assert_eq!(render(list, with(json!({"tools": [{}]}))).unwrap(), "tools");
}

#[test]
fn a_template_can_read_the_date_and_refuse_messages() {
    assert!(render(json!("{{ strftime_now('%Y') }}"), user("")).unwrap().parse::<u32>().unwrap() >= 2025);
    let refusal = render(json!("{{ raise_exception('roles must alternate') }}"), user("")).unwrap_err();
    assert!(refusal.contains("roles must alternate"), "{refusal}");
    assert!(render(json!(null), user("")).unwrap_err().contains("no chat template"));
}

#[test]
fn a_developer_message_is_a_system_message_unless_the_template_knows_better() {
    let developer = || conversation(json!([{"role": "developer", "content": ""}]));
    assert_eq!(render(json!("{{ messages[0].role }}"), developer()).unwrap(), "system");
    assert_eq!(render(json!("{{ 'yes' if messages[0].role == 'developer' }}"), developer()).unwrap(), "yes");
}

#[test]
fn a_continued_message_is_left_open() {
    let open = || Conversation { continue_final_message: true, add_generation_prompt: false, ..user("end ") };
    assert_eq!(render(json!("[{{ messages[0].content }}]end "), open()).unwrap(), "[end ");
    assert_eq!(render(json!("[{{ messages[0].content | trim }}]"), open()).unwrap(), "[end");
    assert!(render(json!("nothing"), open()).unwrap_err().contains("cannot be continued"));
}
