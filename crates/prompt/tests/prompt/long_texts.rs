//! A long text is tokenized in windows, which must give the library's ids for the whole.

use fastrand::Rng;
use kvloom_prompt::Tokenizer;
use serde_json::{Value, json};

use crate::FILES;

/// Stretches of one kind, some longer than a window, so that joints fall inside each kind and between two.
fn text(rng: &mut Rng) -> String {
    let kinds =
        ["1234567890", " ", "a", "the quick fox. ", "\n", "한글中文", "🦀", "-=", "A", "e\u{301}", "<|im_end|>"];
    let stretch = |_| {
        let (kind, most) = (kinds[rng.usize(..kinds.len())], [3, 40, 2000, 50_000][rng.usize(..4)]);
        kind.repeat(1 + rng.usize(..most) / kind.len())
    };
    (0..14).map(stretch).collect()
}

#[track_caller]
fn check(file: &str, seed: u64) {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(saved.path(), file).unwrap();
    let (ours, whole) = (Tokenizer::load(saved.path()).unwrap(), file.parse::<tokenizers::Tokenizer>().unwrap());
    let mut rng = Rng::with_seed(seed);
    let far_line_break = format!("a\n{}\nb", " ".repeat(70_000));
    for text in [text(&mut rng), text(&mut rng), far_line_break, format!("x{}", "1234567".repeat(10_000))] {
        assert!(ours.encode(&text, true).unwrap() == whole.encode_fast(&*text, true).unwrap().get_ids());
    }
}

fn edited(edit: impl FnOnce(&mut Value)) -> String {
    let mut file = serde_json::from_str(&std::fs::read_to_string(&FILES.tokenizer).unwrap()).unwrap();
    edit(&mut file);
    file.to_string()
}

fn byte_level(add_prefix_space: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": false})
}

#[test]
fn with_the_published_tokenizer() {
    check(&edited(|_| {}), 0);
}

#[test]
fn with_digits_in_threes_and_line_breaks_that_take_their_white_space() {
    let words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let file = edited(|file| {
        file["normalizer"] = json!({"type": "NFC"});
        file["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]});
        file["model"]["vocab"]["12"] = 49_152.into();
        let merges = file["model"]["merges"].as_array_mut().unwrap();
        merges.push(if merges[0].is_string() { json!("1 2") } else { json!(["1", "2"]) });
    });
    check(&file, 1);
}

#[test]
fn with_no_words_a_space_in_front_and_special_tokens_around() {
    let file = edited(|file| {
        file["pre_tokenizer"] = byte_level(true);
        file["post_processor"] =
            json!({"type": "BertProcessing", "cls": ["<|im_start|>", 1], "sep": ["<|im_end|>", 2]});
        file["added_tokens"][2]["lstrip"] = true.into();
    });
    check(&file, 2);
}
