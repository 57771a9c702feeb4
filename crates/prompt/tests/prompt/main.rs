mod families;
mod files;
mod grammars;
mod hub;
mod long_texts;
mod stops;
mod templates;
mod text;
mod tools;

use std::fs;
use std::sync::LazyLock;

use kvloom_api::Conversation;
use kvloom_prompt::{FileError, ModelFiles, PromptFormat};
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

#[track_caller]
fn assert_fails<T>(result: Result<T, FileError>, words: &[&str]) {
    let message = result.err().expect("it fails").to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}
