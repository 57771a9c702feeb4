//! Tokenizing a long text a window at a time. The library takes up to 350 bytes for each byte that it is given.
//!
//! A window's last tokens may be wrong, because its text is cut off, and so may its first, because some tokenizers put
//! a space before a text. So windows overlap, and two are joined only where they give the same tokens at the same
//! offsets. A window that the next does not agree with is doubled.

use tokenizers::{Result, Tokenizer};

pub(super) const WINDOW_BYTES: usize = 32 << 10;
/// Windows overlap by three of these: one for the later to settle, one that is compared, and one that the earlier's
/// end may have changed.
const MARGIN_BYTES: usize = 512;

/// Appends the ids of `text`, with no special tokens around them.
pub(super) fn encode(tokenizer: &Tokenizer, text: &str, ids: &mut Vec<u32>) -> Result<()> {
    let mut reader = Reader { tokenizer, text, blank_end: 0, last_line_break: None };
    // The tokens that start before `done` are in `ids`.
    let (mut window, mut done) = (reader.window(0, WINDOW_BYTES)?, 0);
    while window.end < text.len() {
        let joint = window.end - 2 * MARGIN_BYTES;
        let next = window.restart_before(joint - MARGIN_BYTES).map(|start| reader.window(start, WINDOW_BYTES));
        match next.transpose()?.filter(|next| window.agrees(next, joint)) {
            Some(next) => {
                ids.extend(window.between(done, joint).iter().map(|token| token.id));
                (window, done) = (next, joint);
            }
            None => window = reader.window(window.start, 2 * (window.end - window.start))?,
        }
    }
    ids.extend(window.between(done, usize::MAX).iter().map(|token| token.id));
    Ok(())
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    /// Of the last run of white space that a window ended in, so that a long run is searched once.
    blank_end: usize,
    last_line_break: Option<usize>,
}

impl Reader<'_> {
    fn window(&mut self, start: usize, bytes: usize) -> Result<Window> {
        let end = self.text.floor_char_boundary(start + bytes);
        let encoding = self.tokenizer.encode([&self.text[start..end], &self.outlook(end)].concat(), false)?;
        let (ids, offsets, words) = (encoding.get_ids(), encoding.get_offsets(), encoding.get_word_ids());
        let token = |index: usize| Token {
            id: ids[index],
            start: start + offsets[index].0,
            starts_word: index > 0 && words[index] != words[index - 1],
        };
        Ok(Window { start, end, tokens: (0..ids.len()).map(token).collect() })
    }

    /// Stands for the text after `end`. How a run of white space is split depends, however long it is, on whether a
    /// line break is still to come in it, and on the added token that may follow and swallow it.
    fn outlook(&mut self, end: usize) -> String {
        if end >= self.blank_end {
            self.blank_end = self.text.len() - self.text[end..].trim_start().len();
            self.last_line_break = self.text[end..self.blank_end].rfind(['\r', '\n']).map(|at| end + at);
        }
        let line_break = if self.last_line_break >= Some(end) { "\n" } else { "" };
        [line_break, &self.text[self.blank_end..self.text.floor_char_boundary(self.blank_end + MARGIN_BYTES)]].concat()
    }
}

struct Window {
    start: usize,
    end: usize,
    tokens: Vec<Token>,
}

struct Token {
    id: u32,
    /// In the whole text.
    start: usize,
    /// Whether the pre-tokenizer splits the text here.
    starts_word: bool,
}

impl Window {
    fn between(&self, from: usize, to: usize) -> &[Token] {
        let index = |at| self.tokens.partition_point(|token| token.start < at);
        &self.tokens[index(from)..index(to)]
    }

    /// Where the next window starts: at a word if one is near, so that it groups digits as this one does.
    fn restart_before(&self, at: usize) -> Option<usize> {
        let near = self.between(at - 2 * MARGIN_BYTES, at);
        near.iter().rfind(|token| token.starts_word).or(near.last()).map(|token| token.start)
    }

    fn agrees(&self, other: &Window, joint: usize) -> bool {
        let [own, theirs] = [self, other].map(|window| window.between(joint, joint + MARGIN_BYTES));
        let placed = |token: &Token| (token.id, token.start);
        !own.is_empty() && own.iter().map(placed).eq(theirs.iter().map(placed))
    }
}
