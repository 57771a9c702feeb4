use std::fs;

use kvloom_prompt::ModelFiles;
use serde_json::json;

use crate::{assert_fails, conversation, folder, load, tiny_tokenizer};

#[test]
fn a_path_that_is_no_folder_is_not_taken_for_an_id() {
    for model in ["/no/such/folder", "./missing", "../a", "a/b/c", "word", ""] {
        assert_fails(ModelFiles::fetch(model), &[model, "neither a folder"]);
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
