//! A place in a reply that may still be growing.

/// Why no call could be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// More text may complete it.
    Incomplete,
    Invalid,
}

/// The length of the longest start of `marker`, short of all of it, with which `text` ends.
pub(crate) fn begun(text: &str, marker: &str) -> usize {
    (0..marker.len()).rev().find(|&length| text.as_bytes().ends_with(&marker.as_bytes()[..length])).unwrap_or(0)
}

pub(crate) struct Cursor<'a> {
    pub(crate) rest: &'a str,
    /// Whether no more text will come.
    is_whole: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(rest: &'a str, is_whole: bool) -> Cursor<'a> {
        Cursor { rest, is_whole }
    }

    /// What it means that the text has run out.
    pub(super) fn ran_out(&self) -> Stop {
        if self.is_whole { Stop::Invalid } else { Stop::Incomplete }
    }

    /// The next character other than white space.
    pub(super) fn peek(&self) -> Result<char, Stop> {
        self.rest.trim_start().chars().next().ok_or(self.ran_out())
    }

    /// What surely stands before the next `end`, which may be yet to come.
    pub(crate) fn before(&self, end: &str) -> &'a str {
        &self.rest[..self.rest.find(end).unwrap_or_else(|| self.rest.len() - begun(self.rest, end))]
    }

    /// Passes white space and `token`, if that is next.
    pub(super) fn take(&mut self, token: &str) -> Result<bool, Stop> {
        let rest = self.rest.trim_start();
        match rest.strip_prefix(token) {
            Some(after) => self.rest = after,
            None if !self.is_whole && token.starts_with(rest) => return Err(Stop::Incomplete),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn expect(&mut self, token: &str) -> Result<(), Stop> {
        self.take(token)?.then_some(()).ok_or(Stop::Invalid)
    }

    /// After an item of a list: passes a comma, `close` or both, and tells whether the list has ended.
    pub(super) fn ends_list(&mut self, close: &str) -> Result<bool, Stop> {
        if self.take(",")? { self.take(close) } else { self.expect(close).map(|()| true) }
    }

    /// Passes `end`, and gives all that stood before it.
    pub(super) fn until(&mut self, end: &str) -> Result<&'a str, Stop> {
        let (before, after) = self.rest.split_once(end).ok_or(self.ran_out())?;
        self.rest = after;
        Ok(before)
    }

    /// Passes white space and a name, a key or a number, which is all up to white space or punctuation.
    pub(super) fn word(&mut self) -> Result<&'a str, Stop> {
        let rest = self.rest.trim_start();
        let end = rest.find(|c: char| c.is_whitespace() || "()[]{}<>,:=\"'".contains(c));
        let (word, after) = rest.split_at(end.or(self.is_whole.then_some(rest.len())).ok_or(Stop::Incomplete)?);
        self.rest = after;
        if word.is_empty() { Err(Stop::Invalid) } else { Ok(word) }
    }
}
