//! Finds stop strings in text that arrives in pieces, looking at each byte once for each string.

use std::sync::Arc;

/// A request's stop strings, prepared once for all of its choices.
#[derive(Clone)]
pub struct StopStrings {
    patterns: Arc<[Pattern]>,
    include_in_output: bool,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(strings: &[String], include_in_output: bool) -> StopStrings {
        let patterns = strings.iter().filter(|text| !text.is_empty()).map(|text| Pattern::new(text)).collect();
        StopStrings { patterns, include_in_output }
    }

    pub fn matcher(&self) -> StopMatcher {
        StopMatcher { stops: self.clone(), matched: vec![0; self.patterns.len()], held: String::new() }
    }
}

/// Watches one text, and holds back its end while that could be the start of a stop string.
pub struct StopMatcher {
    stops: StopStrings,
    /// For each pattern, how many of its bytes the text ends with.
    matched: Vec<usize>,
    held: String,
}

impl StopMatcher {
    /// Returns the text that can now be shown, and the stop string if one ends the text. The one that completes first
    /// wins, then the one listed first. A string that completes while not `armed` is ordinary text.
    pub fn push(&mut self, piece: &str, armed: bool) -> (String, Option<&str>) {
        let start = self.held.len();
        self.held.push_str(piece);
        for (offset, byte) in piece.bytes().enumerate() {
            if let Some(index) = self.advance(byte).filter(|_| armed) {
                let stop = self.stops.patterns[index].text.as_str();
                let hidden = if self.stops.include_in_output { 0 } else { stop.len() };
                self.held.truncate(start + offset + 1 - hidden);
                return (std::mem::take(&mut self.held), Some(stop));
            }
        }
        let partial = self.matched.iter().copied().max().unwrap_or(0);
        let keep = if self.stops.include_in_output { 0 } else { partial };
        (self.held.drain(..self.held.len() - keep).collect(), None)
    }

    /// Ends a text in which no stop string was found, and returns what was held back.
    pub fn finish(&mut self) -> String {
        self.matched.fill(0);
        std::mem::take(&mut self.held)
    }

    /// Returns the first pattern that `byte` completes.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        let mut completed = None;
        for (index, (pattern, matched)) in self.stops.patterns.iter().zip(&mut self.matched).enumerate() {
            *matched = pattern.step(*matched, byte);
            if *matched == pattern.text.len() {
                *matched = pattern.borders[*matched - 1];
                completed.get_or_insert(index);
            }
        }
        completed
    }
}

/// A string with its Knuth-Morris-Pratt table.
struct Pattern {
    text: String,
    /// `borders[i]` is the length of the longest proper prefix of `text[..=i]` that is also its suffix.
    borders: Vec<usize>,
}

impl Pattern {
    fn new(text: &str) -> Pattern {
        let mut pattern = Pattern { text: text.into(), borders: vec![0] };
        let mut border = 0;
        for byte in text.bytes().skip(1) {
            border = pattern.step(border, byte);
            pattern.borders.push(border);
        }
        pattern
    }

    /// The length of the match after `byte`, given an incomplete match of `matched` bytes before it.
    fn step(&self, mut matched: usize, byte: u8) -> usize {
        let text = self.text.as_bytes();
        while matched > 0 && text[matched] != byte {
            matched = self.borders[matched - 1];
        }
        matched + usize::from(text[matched] == byte)
    }
}
