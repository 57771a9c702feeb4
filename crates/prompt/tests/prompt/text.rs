use std::fs;
use std::path::PathBuf;

use fastrand::Rng;
use kvloom_prompt::Detokenizer;
use serde_json::{Value, json};

use crate::{FILES, SMOL, conversation, folder, load};

#[test]
fn joined_deltas_equal_the_library_decode_of_the_whole() {
    let reference = tokenizers::Tokenizer::from_file(&FILES.tokenizer).unwrap();
    let mut rng = Rng::with_seed(6);
    for _ in 0..2000 {
        // Low ids are special tokens and single bytes; the highest are outside the vocabulary.
        let id = |rng: &mut Rng| if rng.bool() { rng.u32(..270) } else { rng.u32(..49_200) };
        let ids: Vec<_> = (0..rng.usize(..24)).map(|_| id(&mut rng)).collect();
        let skip_special = rng.bool();
        let mut detokenizer = Detokenizer::new(skip_special);
        let joined: String = ids.iter().map(|&id| detokenizer.push(SMOL.tokenizer(), id)).collect();
        assert_eq!(joined + &detokenizer.finish(), reference.decode(&ids, skip_special).unwrap(), "{ids:?}");
    }
}

#[test]
fn characters_split_between_tokens_survive() {
    let (tokenizer, text) = (SMOL.tokenizer(), "\u{feff}안녕하세요 🦀👩‍👩‍👧 naïve");
    let ids = tokenizer.encode(text, false).unwrap();
    assert!(ids.iter().any(|&id| str::from_utf8(tokenizer.token_bytes(id)).is_err()));
    assert_eq!(ids.iter().flat_map(|&id| tokenizer.token_bytes(id).to_vec()).collect::<Vec<_>>(), text.as_bytes());
    assert_eq!(tokenizer.decode(&ids, true), text);
}

#[test]
fn sentencepiece_spaces_and_byte_tokens_decode() {
    let format = load(&folder(&[])).unwrap();
    assert_eq!(format.tokenizer().decode(&[2, 3, 4, 5, 1], true), " hi한");
    assert_eq!(format.tokenizer().decode(&[2, 1, 3], false), " hi</s>\u{fffd}");
}

#[test]
fn the_quick_bound_never_exceeds_the_token_count() {
    let tokenizer = SMOL.tokenizer();
    let longest = (0..49_152).max_by_key(|&id| tokenizer.token_bytes(id).len()).unwrap();
    for text in [tokenizer.decode(&[longest; 20], false), " ".repeat(5000), "=".repeat(5000), "a".into()] {
        let bound = tokenizer.fewest_tokens(&text);
        assert!((1..=tokenizer.encode(&text, false).unwrap().len()).contains(&bound));
    }
}

#[test]
fn a_conversation_gets_the_tokens_that_vllm_gives_it() {
    let prompt = SMOL.render(conversation(json!([{"role": "user", "content": "What is the capital of France?"}])));
    let ids = SMOL.tokenizer().encode(&prompt.unwrap().text, false).unwrap();
    assert_eq!(ids.len(), 37);
    assert_eq!(ids[21..], [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]);
    assert_eq!(SMOL.eos_ids(), [2]);
}

/// The reference outputs are not part of the repository. Both models have the same tokenizer and template.
#[test]
#[ignore = "set KVLOOM_GOLDENS to a folder of smollm2-*.jsonl files"]
fn golden_prompts_tokens_and_texts_match() {
    let golden = PathBuf::from(std::env::var_os("KVLOOM_GOLDENS").expect("KVLOOM_GOLDENS is not set"));
    for file in ["smollm2-135m.jsonl", "smollm2-360m.jsonl"] {
        for line in fs::read_to_string(golden.join(file)).unwrap().lines() {
            let case: Value = serde_json::from_str(line).unwrap();
            let prompt = SMOL.render(conversation(case["messages"].clone())).unwrap();
            assert_eq!(prompt.text, case["prompt"], "{}", case["id"]);
            assert_eq!(json!(SMOL.tokenizer().encode(&prompt.text, false).unwrap()), case["prompt_token_ids"]);
            let generated: Vec<u32> = serde_json::from_value(case["greedy_token_ids"].clone()).unwrap();
            assert_eq!(SMOL.tokenizer().decode(&generated, true), case["text"]);
        }
    }
}
