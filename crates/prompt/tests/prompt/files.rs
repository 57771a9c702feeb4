use std::fs;

use kvloom_prompt::{ModelFiles, PromptFormat, read_json};
use serde_json::{Value, json};

use crate::{assert_fails, conversation, folder, load, tiny_tokenizer};

#[test]
fn a_path_that_is_no_folder_is_not_taken_for_an_id() {
    for model in ["/no/such/folder", "./missing", "../a", "a/b/c", "word", ""] {
        assert_fails(ModelFiles::fetch(model), &[model, "is not a folder"]);
    }
}

#[test]
fn a_missing_file_is_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let folder = folder(&[]);
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_fails(load(&folder), &["has no", name]);
    }
}

#[test]
fn a_truncated_file_is_named() {
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_fails(load(&folder(&[(name, r#"{"version": "#)])), &[name, "truncated"]);
    }
    assert_fails(load(&folder(&[("chat_template.jinja", "{% for")])), &["chat_template.jinja", "not valid"]);
}

#[test]
fn shards_are_listed_once_and_stay_inside_the_folder() {
    let fetch = |weight_map| {
        let index = json!({"weight_map": weight_map}).to_string();
        let folder = folder(&[("model.safetensors.index.json", &index), ("a", ""), ("b", "")]);
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        ModelFiles::fetch(folder.path().to_str().unwrap())
    };
    let weights = fetch(json!({"x": "b", "y": "a", "z": "b"})).unwrap().weights;
    assert_eq!(weights.iter().map(|path| path.file_name().unwrap()).collect::<Vec<_>>(), ["a", "b"]);
    assert_fails(fetch(json!({"x": "a", "y": "c"})), &["has no c"]);
    assert_fails(fetch(json!({"x": "../a"})), &["outside"]);
    assert_fails(fetch(json!({})), &["no shards"]);
}

#[test]
fn end_tokens_come_from_all_three_files_with_or_without_a_bom() {
    for bom in ["", "\u{feff}"] {
        let files = [
            ("config.json", r#"{"eos_token_id": 4}"#),
            ("generation_config.json", r#"{"eos_token_id": [4, 2]}"#),
            ("tokenizer_config.json", r#"{"eos_token": {"content": "</s>"}}"#),
            ("chat_template.jinja", "{{ eos_token }}"),
            ("tokenizer.json", &tiny_tokenizer()),
        ]
        .map(|(name, text)| (name, format!("{bom}{text}")));
        let format = load(&folder(&files.each_ref().map(|(name, text)| (*name, text.as_str())))).unwrap();
        assert_eq!(format.eos_ids(), [1, 2, 4]);
        assert_eq!(format.render(conversation(json!([]))).unwrap().text, "</s>");
    }
}

#[test]
fn values_that_python_saves_in_configs_are_read() {
    let config = r#"{"note": "NaN \" \\", "limit": [0.0, Infinity, -Infinity, NaN], "vision_config": {},
        "bos_token_id": -1, "text_config": {"eos_token_id": 3}}"#;
    let generation = r#"{"top_k": -1, "bos_token_id": -1, "eos_token_id": -1, "top_p": null}"#;
    let folder = folder(&[("config.json", config), ("generation_config.json", generation)]);
    assert_eq!(load(&folder).unwrap().eos_ids(), [3]);
    assert_eq!(read_json::<Value>(&folder.path().join("config.json")).unwrap()["note"], "NaN \" \\");
}

#[test]
fn templates_and_special_tokens_are_found_in_each_of_their_places() {
    let render = |files: &[(&str, &str)], tools: bool| {
        let mut chat = conversation(json!([]));
        chat.variables.extend(tools.then(|| ("tools".into(), json!([]))));
        load(&folder(files)).unwrap().render(chat).unwrap().text
    };
    let legacy = [("config.json", r#"{"vision_config": {}}"#), ("chat_template.json", r#"{"chat_template": "old"}"#)];
    assert_eq!(render(&legacy, false), "old");
    let named = [("chat_template.jinja", "plain"), ("additional_chat_templates/tool_use.jinja", "with")];
    assert_eq!([render(&named, false), render(&named, true)], ["plain", "with"]);
    let tokens = [
        ("chat_template.jinja", "{{ bos_token }} {{ eos_token }} {{ boi_token }}"),
        ("special_tokens_map.json", r#"{"bos_token": {"content": "a"}, "eos_token": "stale"}"#),
        ("tokenizer_config.json", r#"{"eos_token": "b", "extra_special_tokens": {"boi_token": "c"}}"#),
    ];
    assert_eq!(render(&tokens, false), "a b c");
}

#[test]
fn a_given_template_replaces_the_models_own_however_it_was_saved() {
    let folder = folder(&[("chat_template.jinja", "{% for"), ("additional_chat_templates/tool_use.jinja", "{% if")]);
    let load = |name: &str, bytes: &[u8]| {
        let (path, files) = (folder.path().join(name), ModelFiles::fetch(folder.path().to_str().unwrap())?);
        fs::write(&path, bytes).unwrap();
        PromptFormat::load(&files.with_chat_template(Some(path)))
    };
    let text = "{% if true %}\na{{ '\n' }}\n{% endif %}\nb\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for (name, bytes) in [
        ("t.jinja", text.into()),
        ("t.jinja", windows.clone().into_bytes()),
        ("t.txt", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("t.json", json!({"chat_template": text}).to_string().into_bytes()),
    ] {
        assert_eq!(load(name, &bytes).unwrap().render(conversation(json!([]))).unwrap().text, "a\n\nb");
    }
    assert_fails(load("t.jinja", b" \n"), &["t.jinja", "no chat template"]);
    assert_fails(load("t.json", b"{}"), &["t.json", "no chat template"]);
    assert_fails(load("t.jinja", b"caf\xe9"), &["t.jinja", "UTF-8"]);
}
