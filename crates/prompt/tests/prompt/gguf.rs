//! The tokenizer, template and end tokens of a GGUF file.

#[path = "../../../gguf/tests/gguf/writer.rs"]
pub(crate) mod writer;

use std::path::{Path, PathBuf};

use kvloom_gguf::Value;
use kvloom_prompt::{FileError, ModelFiles, PromptFormat};
use serde_json::json;

use self::writer::{Writer, text};
use crate::{FILES, SMOL, assert_fails, conversation};

fn read(path: &Path) -> Result<PromptFormat, FileError> {
    PromptFormat::load(&ModelFiles::fetch(path.to_str().unwrap())?)
}

fn load(file: &Writer) -> Result<PromptFormat, FileError> {
    read(&file.save(tempfile::tempdir().unwrap().path().join("m.gguf")))
}

/// Each token has its type, and a lower score than the one before it.
fn vocabulary(model: &str, tokens: &[(&str, i64)]) -> Writer {
    let mut file = Writer::default();
    file.set("tokenizer.ggml.model", text(model))
        .set("tokenizer.ggml.tokens", Value::List(tokens.iter().map(|token| text(token.0)).collect()))
        .set("tokenizer.ggml.token_type", Value::List(tokens.iter().map(|token| Value::Integer(token.1)).collect()))
        .set("tokenizer.ggml.scores", Value::List((0..tokens.len()).map(|id| Value::Float(-(id as f64))).collect()))
        .set("tokenizer.ggml.bos_token_id", Value::Integer(1))
        .set("tokenizer.ggml.eos_token_id", Value::Integer(2));
    file
}

fn sentence_piece() -> Writer {
    let special =
        [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<|im_end|>", 3), ("<tool>", 4), ("<0xC3>", 6), ("<0xA9>", 6)];
    let plain = ["bc", "ab", "▁a", "▁", "a", "b", "c"].map(|token| (token, 1));
    vocabulary("llama", &[&special[..], &plain].concat())
}

#[test]
fn a_byte_level_vocabulary_gives_the_ids_of_the_models_own_tokenizer() {
    let own: serde_json::Value = kvloom_prompt::read_json(&FILES.tokenizer).unwrap();
    let spellings: Vec<_> = (0..49_152).map(|id| SMOL.tokenizer().spelling(id)).collect();
    let added = own["added_tokens"].as_array().unwrap().len();
    let tokens: Vec<_> =
        spellings.iter().enumerate().map(|(id, token)| (token.as_str(), if id < added { 3 } else { 1 })).collect();
    let merges = own["model"]["merges"].as_array().unwrap().iter().map(|merge| text(merge.as_str().unwrap()));
    let mut file = vocabulary("gpt2", &tokens);
    file.set("tokenizer.ggml.merges", Value::List(merges.collect())).set("tokenizer.ggml.pre", text("smollm"));
    let format = load(&file).unwrap();
    for sample in [include_str!("../../../../README.md"), "<|im_start|>x  12345 I'll\r\n\n \t한국어 🦀<|im_end|>  ", ""]
    {
        let ids = format.tokenizer().encode(sample, true).unwrap();
        assert_eq!(ids, SMOL.tokenizer().encode(sample, true).unwrap());
        assert_eq!(format.tokenizer().decode_alone(&ids).unwrap(), sample);
    }
    assert_eq!(format.tokenizer().share_in_common(SMOL.tokenizer()), 1.0);
}

#[test]
fn a_sentence_piece_vocabulary_merges_by_score_and_falls_back_to_bytes() {
    let format = load(&sentence_piece()).unwrap();
    assert_eq!(format.tokenizer().encode("abc é<tool>ab", true).unwrap(), [1, 9, 7, 10, 5, 6, 4, 10, 8]);
    assert_eq!(format.tokenizer().decode_alone(&[9, 7, 10, 5, 6]).unwrap(), "abc é");
    let mut bare = sentence_piece();
    bare.set("tokenizer.ggml.add_bos_token", Value::Flag(false))
        .set("tokenizer.ggml.add_space_prefix", Value::Flag(false));
    assert_eq!(load(&bare).unwrap().tokenizer().encode("abc", true).unwrap(), [11, 7]);
}

#[test]
fn the_template_and_the_end_tokens_come_from_the_file() {
    let mut file = sentence_piece();
    file.set("tokenizer.chat_template", text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"));
    let format = load(&file).unwrap();
    assert_eq!(format.render(conversation(json!([{"role": "user", "content": "hi"}]))).unwrap().text, "<s>hi</s>");
    assert_eq!(format.eos_ids(), [2, 3]);
}

#[test]
fn a_tokenizer_that_cannot_be_run_is_refused_by_name() {
    assert_fails(load(&Writer::default()), &["it has no tokenizer"]);
    assert_fails(load(&vocabulary("t5", &[("a", 1)])), &["its tokenizer is \"t5\""]);
    assert_fails(load(vocabulary("gpt2", &[("a", 1)]).set("tokenizer.ggml.pre", text("kimi-k2"))), &["\"kimi-k2\""]);
    assert_fails(load(&vocabulary("llama", &[(&"a".repeat(2000), 1)])), &["up to 1024 bytes"]);
    assert_fails(read(Path::new("absent.gguf")), &["absent.gguf cannot be read"]);
}

/// llama.cpp's checkout has real vocabularies, each with texts and the ids that its model's own tokenizer gives.
#[test]
#[ignore = "set KVLOOM_LLAMA_CPP_SOURCE to a checkout of llama.cpp"]
fn real_vocabularies_give_the_ids_that_llama_cpp_is_tested_against() {
    let folder = PathBuf::from(std::env::var_os("KVLOOM_LLAMA_CPP_SOURCE").expect("it is not set")).join("models");
    for name in ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "refact", "starcoder", "gpt-2"] {
        let file = |ending| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
        let (format, [texts, ids]) =
            (read(&file("")).unwrap(), [".inp", ".out"].map(|end| std::fs::read_to_string(file(end)).unwrap()));
        assert!(ids.lines().count() > 40);
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(format.tokenizer().encode(text, false).unwrap(), expected, "{name}: {text:?}");
        }
    }
}
