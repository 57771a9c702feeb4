mod families;
mod files;
mod gguf;
mod grammars;
mod hub;
mod long_texts;
mod loose_schemas;
mod next_turns;
mod steering;
mod stops;
mod templates;
mod text;
mod tools;

use std::fs;
use std::sync::LazyLock;

use kvloom_api::{Conversation, Function, Output, Tools};
use kvloom_prompt::{FileError, ModelFiles, PromptFormat, Sorter};
use serde_json::{Value, json};
use tempfile::TempDir;

static FILES: LazyLock<ModelFiles> =
    LazyLock::new(|| ModelFiles::fetch("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap());
static SMOL: LazyLock<PromptFormat> = LazyLock::new(|| PromptFormat::load(&FILES).unwrap());

/// A SentencePiece vocabulary, as Llama 2's, with the three bytes of "한".
fn tiny_tokenizer() -> String {
    let vocab = json!({"<s>": 0, "</s>": 1, "▁hi": 2, "<0xED>": 3, "<0x95>": 4, "<0x9C>": 5});
    let end = json!({
        "id": 1, "content": "</s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let space = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    json!({
        "version": "1.0",
        "added_tokens": [end],
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    })
    .to_string()
}

/// A folder with the least that a model needs, and `files` laid over it.
fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let tokenizer = tiny_tokenizer();
    let least = [("config.json", "{}"), ("tokenizer.json", &tokenizer), ("model.safetensors", "")];
    for (name, text) in least.iter().chain(files) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn load(folder: &TempDir) -> Result<PromptFormat, FileError> {
    PromptFormat::load(&ModelFiles::fetch(folder.path().to_str().unwrap())?)
}

fn conversation(messages: Value) -> Conversation {
    let messages = serde_json::from_value(messages).unwrap();
    Conversation { messages, add_generation_prompt: true, ..Conversation::default() }
}

fn one_tool(parameters: Value) -> Tools {
    Tools { functions: vec![Function { name: "f".into(), parameters, strict: false }], required: false, parallel: true }
}

/// What `sorter` makes of a reply that comes in `pieces`.
fn sorted<'a>(mut sorter: Sorter, pieces: impl IntoIterator<Item = &'a str>) -> Output {
    let mut whole = Output::default();
    for (piece, last) in pieces.into_iter().map(|piece| (piece, false)).chain([("", true)]) {
        let mut output = Output::default();
        sorter.push(piece, last, &mut output);
        whole.append(output);
    }
    whole
}

/// Arguments as their value, or as text if they are not JSON.
fn arguments(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

#[track_caller]
fn assert_fails<T>(result: Result<T, FileError>, words: &[&str]) {
    let message = result.err().expect("it fails").to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}
