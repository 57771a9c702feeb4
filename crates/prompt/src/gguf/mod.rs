//! A GGUF file's metadata, in the terms of the files that a model on Hugging Face has beside its weights.

mod choose;
mod splitting;
mod vocabulary;

use std::path::Path;

use kvloom_gguf::{Header, Value as Entry};
use serde_json::{Value, json};

pub(crate) use self::choose::{choose, quantizations};
use self::vocabulary::Vocabulary;
use crate::format::Contents;
use crate::template::{DEFAULT, TOOL_USE};
use crate::{FileError, Tokenizer};

/// Tokens that end a turn in the families that the engine runs. A file names only one or two of a model's.
const END_TOKENS: [&str; 9] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|return|>",
];

pub(crate) fn read(path: &Path) -> Result<Contents, FileError> {
    let header = Header::read(path)?;
    let vocabulary = Vocabulary::of(&header).map_err(|cause| FileError::unreadable(path, cause))?;
    let tokenizer = Tokenizer::new(vocabulary.tokenizer().map_err(|cause| FileError::unreadable(path, cause))?, path)?;
    // In gpt-oss, `<|end|>` ends a message within a turn.
    let ends_turn = tokenizer.token_id("<|call|>").is_none().then_some("<|end|>");
    let spelled = END_TOKENS.into_iter().chain(ends_turn).filter_map(|token| tokenizer.token_id(token));
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|name| vocabulary.named(name)).map(|(id, _)| id);
    let eos_ids = spelled.filter(|&id| tokenizer.is_special(id)).chain(named).collect();
    let text = |name| vocabulary.named(name).map(|(_, text)| text);
    let settings = json!({
        "chat_template": {
            DEFAULT: header.text("tokenizer.chat_template"),
            TOOL_USE: header.text("tokenizer.chat_template.tool_use"),
        },
        "bos_token": text("bos"), "eos_token": text("eos"), "unk_token": text("unknown"), "pad_token": text("padding"),
    });
    let sampling = serde_json::from_value(sampling(&header)).map_err(|cause| FileError::unreadable(path, cause))?;
    Ok(Contents { tokenizer, settings, eos_ids, sampling })
}

fn sampling(header: &Header) -> Value {
    let get = |name: &str| header.get(&format!("general.sampling.{name}"));
    let number = |name| get(name).and_then(Entry::as_f64);
    json!({
        "temperature": number("temp"), "top_p": number("top_p"), "min_p": number("min_p"),
        "top_k": get("top_k").and_then(Entry::as_u32), "repetition_penalty": number("penalty_repeat"),
    })
}
