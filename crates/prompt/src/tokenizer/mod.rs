//! Text to token ids and back, through the tokenizer library.

mod encoder;
mod windows;

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use kvloom_api::MarkedText;
use tokenizers::{DecoderWrapper, Encoding, Token};

pub use self::encoder::{EncoderTokenizer, Segment};
use crate::settings::read_text;
use crate::{FileError, PromptError};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Indexed by token id.
    pieces: Vec<Piece>,
    /// Stands in for the ids that pad a model's vocabulary past its tokenizer's.
    unassigned: Piece,
    longest_piece: usize,
}

#[derive(Default)]
struct Piece {
    bytes: Arc<[u8]>,
    special: bool,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`.
    pub fn load(path: &Path) -> Result<Tokenizer, FileError> {
        Tokenizer::new(read(path)?, path)
    }

    /// `path` is where `inner` came from.
    pub(crate) fn new(inner: tokenizers::Tokenizer, path: &Path) -> Result<Tokenizer, FileError> {
        let inner = unpadded(inner, path)?;
        let spelling = inner
            .get_decoder()
            .and_then(Spelling::of)
            .ok_or_else(|| FileError::unreadable(path, "only byte-level and SentencePiece decoders are supported"))?;
        let added = inner.get_added_tokens_decoder();
        let piece = |id| Piece {
            bytes: spelling.bytes(&inner.id_to_token(id).unwrap_or_default()).into(),
            special: added.get(&id).is_some_and(|token| token.special),
        };
        let count = added.keys().map(|id| id + 1).fold(inner.get_vocab_size(false) as u32, u32::max);
        let pieces: Vec<Piece> = (0..count).map(piece).collect();
        let longest_piece = pieces.iter().map(|piece| piece.bytes.len()).fold(1, usize::max);
        Ok(Tokenizer { inner, pieces, unassigned: Piece::default(), longest_piece })
    }

    /// Takes a few megabytes beyond the ids, however long the text is.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, PromptError> {
        self.try_encode(text, add_special_tokens).map_err(|error| PromptError::Tokenize(error.to_string()))
    }

    fn try_encode(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        if text.len() <= windows::WINDOW_BYTES {
            return Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec());
        }
        const TEXT: u32 = u32::MAX;
        let stand_in = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let mut ids = Vec::new();
        for &id in self.inner.post_process(stand_in, None, add_special_tokens)?.get_ids() {
            if id == TEXT { windows::encode(&self.inner, text, &mut ids)? } else { ids.push(id) }
        }
        Ok(ids)
    }

    /// Also gives the tokens of each span that has any. A span is tokenized alone, so that its tokens do not depend on
    /// its neighbours.
    pub fn encode_marked(
        &self,
        marked: &MarkedText,
        add_special_tokens: bool,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>), PromptError> {
        let (mut ids, mut spans, mut done) = (Vec::new(), Vec::new(), 0);
        for span in marked.spans.iter().filter(|span| !span.is_empty()) {
            ids.extend(self.encode(&marked.text[done..span.start], add_special_tokens && done == 0)?);
            let start = ids.len();
            ids.extend(self.encode(&marked.text[span.clone()], false)?);
            spans.extend(Some(start..ids.len()).filter(|tokens| !tokens.is_empty()));
            done = span.end;
        }
        ids.extend(self.encode(&marked.text[done..], add_special_tokens && done == 0)?);
        Ok((ids, spans))
    }

    /// A lower bound on the tokens in `text`, at no cost.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len().div_ceil(self.longest_piece)
    }

    /// The text of `ids` on their own: the inverse of [`Tokenizer::encode`], which may put a space before a text.
    pub fn decode_alone(&self, ids: &[u32]) -> Result<String, PromptError> {
        self.inner.decode(ids, false).map_err(|error| PromptError::Detokenize(error.to_string()))
    }

    /// A token as the vocabulary writes it, such as `Ġworld`.
    pub fn spelling(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    /// The bytes that a token stands for, which need not be whole characters.
    pub fn token_bytes(&self, id: u32) -> &Arc<[u8]> {
        &self.piece(id).bytes
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The share of the larger vocabulary's ids that stand for the same bytes in both.
    pub fn share_in_common(&self, other: &Tokenizer) -> f64 {
        let same = self.pieces.iter().zip(&other.pieces).filter(|(ours, theirs)| ours.bytes == theirs.bytes).count();
        same as f64 / self.pieces.len().max(other.pieces.len()).max(1) as f64
    }

    pub(crate) fn token_count(&self) -> u32 {
        self.pieces.len() as u32
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.piece(id).special
    }

    /// The special tokens that are spelled out in `text`, in order.
    pub(crate) fn special_ids_in(&self, text: &str) -> Vec<u32> {
        self.encode(text, false).unwrap_or_default().into_iter().filter(|&id| self.is_special(id)).collect()
    }

    fn piece(&self, id: u32) -> &Piece {
        self.pieces.get(id as usize).unwrap_or(&self.unassigned)
    }
}

fn read(path: &Path) -> Result<tokenizers::Tokenizer, FileError> {
    let invalid = |error| FileError::unreadable(path, format!("the file is truncated or not valid ({error})"));
    read_text(path)?.parse().map_err(invalid)
}

/// Some files keep the settings of their training run, which would silently cut or pad prompts.
fn unpadded(mut inner: tokenizers::Tokenizer, path: &Path) -> Result<tokenizers::Tokenizer, FileError> {
    inner.with_padding(None).with_truncation(None).map_err(|error| FileError::unreadable(path, error))?;
    Ok(inner)
}

/// How a vocabulary writes bytes. The library decodes only to strings, which loses the parts of a split character.
enum Spelling {
    /// GPT-2's: each byte has a printable character.
    ByteLevel(HashMap<char, u8>),
    /// `▁` is a space and `<0xAB>` is a byte.
    SentencePiece,
}

impl Spelling {
    fn of(decoder: &DecoderWrapper) -> Option<Spelling> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Spelling::ByteLevel(byte_alphabet())),
            DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => Some(Spelling::SentencePiece),
            DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().find_map(Spelling::of),
            _ => None,
        }
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            // An added token is written as it reads, and may hold characters outside the alphabet.
            Spelling::ByteLevel(alphabet) => {
                token.chars().map(|c| alphabet.get(&c).copied()).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Spelling::SentencePiece => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => token.replace('▁', " ").into(),
                }
            }
        }
    }
}

/// Printable Latin-1 bytes stand for themselves; the others take the code points from 256 up, in order.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
