//! The part of a reply whose place is not yet known.

use crate::calls::begun;

#[derive(Clone)]
pub(super) struct Held {
    text: String,
    /// Whether the reply has ended.
    pub(super) is_whole: bool,
    /// Whether nothing but white space has followed a marker.
    after_marker: bool,
}

impl Held {
    pub(super) fn new(after_marker: bool) -> Held {
        Held { text: String::new(), is_whole: false, after_marker }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn push(&mut self, piece: &str, is_last: bool) {
        self.text += if self.after_marker { piece.trim_start() } else { piece };
        self.after_marker &= self.text.is_empty();
        self.is_whole = is_last;
    }

    /// Drops `marker`, which must be next, and the white space on both sides of it.
    pub(super) fn drop_marker(&mut self, marker: &str) {
        self.drop_all_but(self.text.trim_start().len() - marker.len());
    }

    /// Keeps the last `bytes`, less any white space that they start with.
    pub(super) fn drop_all_but(&mut self, bytes: usize) {
        self.text = self.text[self.text.len() - bytes..].trim_start().to_owned();
        self.after_marker = self.text.is_empty();
    }

    /// Drops the start of `marker` that the text ends with, if that has at least `least` bytes.
    pub(super) fn drop_cut_marker(&mut self, marker: &str, least: usize) {
        let length = begun(&self.text, marker);
        if length >= least {
            self.text.truncate(self.text[..self.text.len() - length].trim_end().len());
        }
    }

    pub(super) fn release(&mut self, bytes: usize, into: &mut String) {
        into.extend(self.text.drain(..bytes));
    }

    /// Moves out all that cannot be one of `markers` or the white space before it. Returns the marker that is then next.
    pub(super) fn release_up_to<'m>(&mut self, markers: &[&'m str], into: &mut String) -> Option<&'m str> {
        let found = markers.iter().filter_map(|&marker| Some((self.text.find(marker)?, marker))).min();
        let end = match (found, markers.iter().map(|marker| begun(&self.text, marker)).max()) {
            (Some((at, _)), _) => self.text[..at].trim_end().len(),
            (None, Some(length)) if !self.is_whole => self.text[..self.text.len() - length].trim_end().len(),
            (None, _) => self.text.len(),
        };
        self.release(end, into);
        found.map(|(_, marker)| marker)
    }
}
