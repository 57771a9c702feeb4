use std::sync::Arc;

use encoding_rs::{Decoder, UTF_8};

use crate::Tokenizer;

/// Turns tokens into text one at a time, in time proportional to their bytes.
///
/// A character split between tokens is held until it is whole, so the joined pieces equal the decode of all the tokens.
pub struct Detokenizer {
    decoder: Decoder,
    skip_special_tokens: bool,
    /// Special tokens that are never skipped.
    kept: Arc<[u32]>,
}

impl Detokenizer {
    pub fn new(skip_special_tokens: bool) -> Detokenizer {
        Detokenizer { decoder: UTF_8.new_decoder_without_bom_handling(), skip_special_tokens, kept: Arc::default() }
    }

    /// Spells out these special tokens even if it skips the others.
    #[must_use]
    pub fn keeping(self, kept: Arc<[u32]>) -> Detokenizer {
        Detokenizer { kept, ..self }
    }

    /// The text that this token completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        if self.skip_special_tokens && tokenizer.is_special(id) && !self.kept.contains(&id) {
            return String::new();
        }
        decode(&mut self.decoder, tokenizer.token_bytes(id), false)
    }

    /// Ends the text, with U+FFFD if it stops inside a character.
    pub fn finish(&mut self) -> String {
        let mut ended = std::mem::replace(&mut self.decoder, UTF_8.new_decoder_without_bom_handling());
        decode(&mut ended, &[], true)
    }
}

fn decode(decoder: &mut Decoder, bytes: &[u8], last: bool) -> String {
    // With the worst case reserved, one call takes all of the input.
    let mut text = String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).expect("a token is short"));
    let _ = decoder.decode_to_string(bytes, &mut text, last);
    text
}

impl Tokenizer {
    /// The text that `ids` add to whatever came before them, so a leading space is kept.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> String {
        let mut detokenizer = Detokenizer::new(skip_special_tokens);
        let text: String = ids.iter().map(|&id| detokenizer.push(self, id)).collect();
        text + &detokenizer.finish()
    }
}
