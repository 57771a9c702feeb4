//! The tokenizer of an embedding or reranking model, whose tokens are never turned back into text.

use std::path::Path;

use tokenizers::{Encoding, TruncationParams, truncate_encodings};

use crate::{FileError, PromptError};

pub struct EncoderTokenizer {
    inner: tokenizers::Tokenizer,
    lowercases: bool,
}

/// A text's tokens, before special ones are added.
#[derive(Clone)]
pub struct Segment(Encoding);

impl EncoderTokenizer {
    /// Reads a `tokenizer.json`.
    pub fn load(path: &Path, lowercases: bool) -> Result<Self, FileError> {
        Ok(Self { inner: super::unpadded(super::read(path)?, path)?, lowercases })
    }

    pub fn segment(&self, text: &str) -> Result<Segment, PromptError> {
        let text = if self.lowercases { &text.to_lowercase() } else { text };
        self.inner.encode_fast(text.trim(), false).map(Segment).map_err(failed)
    }

    /// The model's input for one text or a pair, and how many of its tokens belong to the first text. With `most`, the
    /// ends of the texts are cut to fit that many tokens, the longer one first.
    pub fn join(
        &self,
        first: Segment,
        second: Option<Segment>,
        most: Option<usize>,
    ) -> Result<(Vec<u32>, usize), PromptError> {
        let (mut first, mut second) = (first.0, second.map(|second| second.0));
        if let Some(most) = most {
            let added = self
                .inner
                .get_post_processor()
                .map_or(0, |adder| tokenizers::PostProcessor::added_tokens(adder, second.is_some()));
            let params = TruncationParams { max_length: most.saturating_sub(added), ..TruncationParams::default() };
            (first, second) = truncate_encodings(first, second, &params).map_err(failed)?;
            second.iter_mut().chain([&mut first]).for_each(|text| drop(text.take_overflowing()));
        }
        let joined = self.inner.post_process(first, second, true).map_err(failed)?;
        Ok((joined.get_ids().to_vec(), joined.get_type_ids().iter().take_while(|&&segment| segment == 0).count()))
    }
}

fn failed(error: impl ToString) -> PromptError {
    PromptError::Tokenize(error.to_string())
}
