//! Spans: the parts of a prompt whose KV may be reused at any position.

mod auto;
mod offsets;
mod paragraphs;
mod reuse;
mod warm;

use std::ops::Range;

pub use auto::{AutoSpans, Speaker};
pub use offsets::Offsets;
pub use reuse::{KvReuse, ReusePolicy};
pub use warm::Warm;

/// Text, some of which is spans.
#[derive(Debug, Default, PartialEq)]
pub struct MarkedText {
    pub text: String,
    /// Ranges of bytes, ascending and disjoint.
    pub spans: Vec<Range<usize>>,
}

/// Some bytes of one message's content.
#[derive(Clone, Debug, PartialEq)]
pub struct Passage {
    pub message: usize,
    pub bytes: Range<usize>,
}
