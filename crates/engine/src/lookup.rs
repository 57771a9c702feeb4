//! Speculation by prompt lookup: guessing that the text goes on as it did the last time that it ended this way.
//!
//! Guesses ride along with a decoding step, which is bound by reading the weights and so has arithmetic to spare. Each
//! token is still sampled from its own logits, so they change the speed and never the output.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::iter::successors;

/// A step with more rows than this has no arithmetic to spare.
pub(crate) const SPARE_ROWS: usize = 16;
/// How many of the latest occurrences of an ending are compared.
const CANDIDATES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    /// The most tokens guessed in one step.
    pub tokens: usize,
    /// A shorter match gives no guess.
    pub least_match: usize,
    /// A match this long gives every guess; a shorter one gives fewer than it has tokens.
    pub full_match: usize,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { tokens: 11, least_match: 3, full_match: 12 }
    }
}

/// An index of one growing text.
pub(crate) struct Guesser {
    settings: Lookup,
    /// For the hash of each run of `least_match` tokens, where it last ended.
    latest: HashMap<u64, usize>,
    /// For each end so far, the end before it of the same run.
    earlier: Vec<Option<usize>>,
}

impl Guesser {
    pub(crate) fn new(settings: Lookup) -> Self {
        Self { settings, latest: HashMap::new(), earlier: Vec::new() }
    }

    /// At most `most` tokens that may follow `text`, which must extend that of the last call.
    pub(crate) fn guess(&mut self, text: &[u32], most: usize) -> Vec<u32> {
        let Lookup { tokens, least_match, full_match } = self.settings;
        for end in self.earlier.len()..=text.len() {
            let key = |start: usize| BuildHasherDefault::<DefaultHasher>::new().hash_one(&text[start..end]);
            self.earlier.push(end.checked_sub(least_match).and_then(|start| self.latest.insert(key(start), end)));
        }
        let matched = |end: usize| {
            text[..end].iter().rev().zip(text.iter().rev()).take(full_match).take_while(|(a, b)| a == b).count()
        };
        let ends = successors(self.earlier[text.len()], |&end| self.earlier[end]).take(CANDIDATES);
        let Some((length, end)) = ends.map(|end| (matched(end), end)).max() else { return Vec::new() };
        let earned = if length == full_match { tokens } else { tokens.min(length.saturating_sub(1)) };
        // Where the copy catches up with its source, the text is repeating itself.
        text[end..].iter().copied().cycle().take(earned.min(most)).collect()
    }
}
