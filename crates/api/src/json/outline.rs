//! A JSON text with its long strings emptied, so that the parser reads the structure and not the prose.
//!
//! A parser branches at every escape, and prose has one in each line, which made that most of the cost of a long
//! request. Here a string is checked a stretch at a time, with one branch for each stretch.

use std::borrow::Cow;

use memchr::memchr;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

/// Longer than any key that is read, however it is escaped.
const LONG_STRING_BYTES: usize = 256;
const STRETCH: usize = 64;

pub type Raw<'a> = Option<&'a RawValue>;

/// Invariant: the skeleton is JSON exactly if the whole is.
pub struct Outline<'a> {
    whole: &'a [u8],
    /// The whole, if anything was cut from it.
    text: &'a str,
    skeleton: Cow<'a, [u8]>,
    /// For each emptied string, where it closes in the skeleton and how much had been cut by then.
    cuts: Vec<(usize, usize)>,
    /// False if no string has `\u` or `\/`, the only escapes that one JSON writer uses where another does not.
    pub may_have_optional_escapes: bool,
}

impl<'a> Outline<'a> {
    pub fn of(whole: &'a [u8]) -> Self {
        let uncut =
            Self { whole, text: "", skeleton: Cow::Borrowed(whole), cuts: Vec::new(), may_have_optional_escapes: true };
        let Ok(text) = simdutf8::basic::from_utf8(whole) else { return uncut };
        let (mut skeleton, mut cuts, mut copied, mut position) = (Vec::new(), Vec::new(), 0, 0);
        let mut may_have_optional_escapes = false;
        while let Some(quote) = memchr(b'"', &whole[position..]) {
            let start = position + quote + 1;
            let Some(end) = string_end(whole, start, &mut may_have_optional_escapes) else { return uncut };
            if end - start >= LONG_STRING_BYTES {
                skeleton.extend_from_slice(&whole[copied..start]);
                cuts.push((skeleton.len(), end - skeleton.len()));
                copied = end;
            }
            position = end + 1;
        }
        if cuts.is_empty() {
            return Self { may_have_optional_escapes, ..uncut };
        }
        skeleton.extend_from_slice(&whole[copied..]);
        Self { whole, text, skeleton: skeleton.into(), cuts, may_have_optional_escapes }
    }

    pub fn whole(&self) -> &'a [u8] {
        self.whole
    }

    pub fn skeleton(&self) -> &[u8] {
        &self.skeleton
    }

    /// A value of the skeleton, as the whole has it.
    pub fn restore<'s>(&'s self, value: &'s RawValue) -> &'s str {
        if self.cuts.is_empty() {
            return value.get();
        }
        let in_whole = |offset: usize| {
            let earlier = &self.cuts[..self.cuts.partition_point(|&(closes, _)| closes <= offset)];
            offset + earlier.last().map_or(0, |&(_, cut)| cut)
        };
        let start = value.get().as_ptr().addr() - self.skeleton.as_ptr().addr();
        &self.text[in_whole(start)..in_whole(start + value.get().len())]
    }

    /// `None` if the value is absent or is not a `T`.
    pub fn parse<T: DeserializeOwned>(&self, value: Raw) -> Option<T> {
        serde_json::from_str(self.restore(value?)).ok()
    }
}

/// Where the string whose first byte is at `position` has its closing quote. `None` if it is not a valid one.
fn string_end(json: &[u8], mut position: usize, has_optional_escapes: &mut bool) -> Option<usize> {
    loop {
        while let Some(stretch) = json.get(position..)?.first_chunk().filter(|stretch| is_plain(stretch)) {
            position += STRETCH + usize::from(stretch[STRETCH - 1] == b'\\');
        }
        let stretch_end = position + STRETCH;
        while position < stretch_end {
            let rest = json.get(position..)?;
            let ordinary =
                rest.iter().take(STRETCH).take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\').count();
            let rest = &rest[ordinary..];
            *has_optional_escapes |= matches!(rest, [b'\\', b'u' | b'/', ..]);
            position += ordinary
                + match rest {
                    [b'"', ..] => return Some(position + ordinary),
                    [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                    [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => 6,
                    [] | [b'\\' | ..b' ', ..] => return None,
                    _ => 1,
                };
        }
    }
}

/// Whether a stretch, given with the byte after it, has no end of a string and no escapes but the commonest.
fn is_plain(bytes: &[u8; STRETCH + 1]) -> bool {
    // Without short cuts, so that it compiles to vector instructions.
    let is_odd = |(&byte, &next): (&u8, &u8)| {
        let (escapes, quotes) = (byte == b'\\', next == b'"');
        (byte < b' ') | (escapes & !(quotes | (next == b'n') | (next == b't'))) | (!escapes & quotes)
    };
    bytes[0] != b'"' && bytes[..STRETCH].iter().zip(&bytes[1..]).fold(0, |odd, pair| odd | u8::from(is_odd(pair))) == 0
}
