//! A prompt as tokens.

use std::ops::Range;

pub(crate) struct Encoded {
    pub(crate) ids: Vec<u32>,
    /// The tokens of each span that was found in the text.
    pub(crate) spans: Vec<Range<usize>>,
    /// Absent if the prompt came as tokens.
    pub(crate) text: Option<String>,
}
