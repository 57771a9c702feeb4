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

/// Each expected text is what transformers renders.
#[test]
fn jinja_behaves_as_it_does_in_python() {
    let x = json!({"b": [1e-5, 1e16, 0.0001, 1.0, 15e21, 7], "a": {"é😀": null}, "e": [], "s": "it's"});
    for (template, expected) in [
        ("a {%- generation -%} b\n  {% endgeneration %}\nc generation", "ab\nc generation"),
        ("{{ 'yes' if tools is iterable and tools|length else 'no' }}", "no"),
        (
            "{{ 'a' is sequence }} {{ x is sequence }} {{ x.b[1:] is sequence }} {{ 1 is sequence }}",
            "True True True False",
        ),
        ("{{ x.b | tojson }}", "[1e-05, 1e+16, 0.0001, 1.0, 1.5e+22, 7]"),
        ("{{ x.b[0] }} {{ x.b[1] | string }} {{ [x.b[0], x.a, x.s] }}", "1e-05 1e+16 [1e-05, {'é😀': None}, \"it's\"]"),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#"{"\u00e9\ud83d\ude00": null}"#),
        ("{{ {'b': 1, 'a': [2, 3]} | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"a":[2,3],"b":1}"#),
        ("{{ [x.e, [1]] | tojson(indent='\t') }}", "[\n\t[],\n\t[\n\t\t1\n\t]\n]"),
        (
            "{{ 'a.b.c'.rsplit('.', 1) }} {{ 'a.b.c'.partition('.')[2] }} {{ 'a.b.c'.rpartition('.')[0] }}",
            "['a.b', 'c'] b.c a.b",
        ),
        ("{{ 'abc'.removeprefix('a').removesuffix('c') }} {{ 'éa'.index('a') }} {{ x.b.index(7) }}", "b 1 5"),
    ] {
        assert_eq!(render(json!(template), with(json!({"x": x}))).unwrap(), expected, "{template}");
    }
}

fn tool_loop() -> Conversation {
    let call = |x: u8| json!({"id": "a", "function": {"name": "f", "arguments": {"x": x}}});
    let mut chat = conversation(json!([
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call(1), call(2)]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
        {"role": "user", "content": "more"},
    ]));
    chat.variables.insert("tools".into(), json!([{"function": {"name": "f"}}]));
    chat
}

#[test]
fn calls_that_a_template_would_drop_are_written_as_the_model_wrote_them() {
    let turns = "{% for m in messages %}|{{ m.role }}:{{ m.content }}{{ m.thinking }}{{ m.tools }}{% endfor %}";
    assert_eq!(
        render(
            json!(format!("{{# <|tool_list_start|> #}}{{{{ tools[0].function.name if tools }}}}{turns}")),
            tool_loop()
        )
        .unwrap(),
        "f|user:go|assistant:<|tool_call_start|>[f(x=1), f(x=2)]<|tool_call_end|>hm|tool:one|tool:two|user:more"
    );
    let phi = render(json!(format!("{{# <|/tool|> #}}{turns}")), tool_loop()).unwrap();
    assert!(phi.starts_with(r#"|system:[{"name": "f"}]|user:go|assistant:<|tool_call|>[{"name": "f", "#), "{phi}");
}

#[test]
fn results_become_one_user_turn_for_a_template_that_knows_no_tools() {
    let text = render(json!("{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}"), tool_loop()).unwrap();
    let results = "|user:<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>\nmore";
    assert!(text.ends_with(results), "{text}");
}

#[test]
fn a_template_gets_the_parts_and_descriptions_that_it_cannot_do_without() {
    assert_eq!(render(json!("{{ messages[0].content[0].text }}"), user("hi")).unwrap(), "hi");
    let template = "{% for tool in tools %}{{ tool.function.name + ':' + tool.function.description }}{% endfor %}";
    assert_eq!(render(json!(template), tool_loop()).unwrap(), "f:");
}

#[test]
fn tools_are_explained_by_the_user_where_there_is_no_system_role() {
    let template = "{{ raise_exception('no system') if messages[0].role == 'system' }}{{ messages[0].content }}";
    let text = render(json!(template), tool_loop()).unwrap();
    assert!(text.starts_with("You can call these functions") && text.ends_with("\n\ngo"), "{text}");
}

#[test]
fn messages_are_merged_only_where_the_template_would_refuse_or_drop_them() {
    let show = "[{{ m.role }}]{{ m.content }}";
    let alternate = "{{ raise_exception('alternate') if not loop.first and m.role in [loop.previtem.role, 'system'] }}";
    let roles = ["developer", "developer", "user", "user", "assistant", "assistant", "system", "user"];
    let messages: Value =
        roles.iter().zip(1..).map(|(role, n)| json!({"role": role, "content": n.to_string()})).collect();
    for (body, expected) in [
        (show.to_owned(), "[system]1[system]2[user]3[user]4[assistant]5[assistant]6[system]7[user]8"),
        (
            format!("{{% if loop.first or m.role != 'system' %}}{show}{{% endif %}}"),
            "[system]1+2[user]3[user]4[assistant]5[assistant]6[user]7[user]8",
        ),
        (format!("{alternate}{show}"), "[system]1+2[user]3+4[assistant]5+6[user]7+8"),
        (
            format!("{alternate}{{{{ raise_exception('no system') if m.role == 'system' }}}}{show}"),
            "[user]1+2+3+4[assistant]5+6[user]7+8",
        ),
    ] {
        let text =
            render(json!(format!("{{% for m in messages %}}{body}{{% endfor %}}")), conversation(messages.clone()));
        assert_eq!(text.unwrap().replace("\n\n", "+"), expected);
    }
}

#[test]
fn a_remark_after_a_result_joins_it_where_the_template_takes_none() {
    let template = "{{ tools[0].function.name if tools }}{% for m in messages %}\
        {{ raise_exception('no') if not loop.first and (m.role == 'system' or loop.previtem.role == 'tool') }}\
        [{{ m.role }}]{{ m.content }}{% endfor %}";
    let messages = json!([{"role": "tool", "content": "1"}, {"role": "system", "content": "2"}]);
    assert_eq!(render(json!(template), conversation(messages)).unwrap(), "[tool]1\n\n2");
}

#[test]
fn a_botched_call_comes_back_without_arguments_where_the_template_needs_an_object() {
    let calls = json!([{"function": {"name": "f", "arguments": "{\"x\":"}}]);
    for (arguments, expected) in [("arguments", "f{\"x\":"), ("arguments.items() | list", "f[]")] {
        let call = format!("{{{{ c.function.name }}}}{{{{ c.function.{arguments} }}}}");
        let template =
            format!("{{% for m in messages %}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}");
        let messages = json!([{"role": "assistant", "content": "", "tool_calls": calls}]);
        assert_eq!(render(json!(template), conversation(messages)).unwrap(), expected);
    }
}
