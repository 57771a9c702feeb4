//! Finds the `usage` member of a JSON object that passes by in chunks, without keeping the object.

use memchr::memchr2;

use super::reported::{ReportedUsage, USAGE_KEYS};

/// A longer `usage` is not read.
const USAGE_BYTES: usize = 64 << 10;

/// Only the outermost object's member counts: a reply may repeat a client's tools and metadata, which can have any keys.
#[derive(Debug, Default)]
pub(super) struct UsageMember {
    /// How many objects are open.
    depth: usize,
    in_string: bool,
    /// Whether the next byte follows a backslash in a string.
    is_escaped: bool,
    /// What the latest string lacks of being each of [`USAGE_KEYS`], or `None` if it is another string.
    key_rests: [Option<&'static [u8]>; 2],
    /// The text of the member's value so far, while that is open.
    value: Option<Vec<u8>>,
}

impl UsageMember {
    /// Returns the usage, if `chunk` completes it.
    pub(super) fn push(&mut self, mut chunk: &[u8]) -> Option<ReportedUsage> {
        let mut usage = None;
        while !chunk.is_empty() {
            let is_escaped = std::mem::take(&mut self.is_escaped);
            let mark = match (is_escaped, self.in_string) {
                (true, _) => Some(0),
                (false, true) => memchr2(b'"', b'\\', chunk),
                (false, false) => chunk.iter().position(|byte| matches!(byte, b'"' | b'{' | b'}')),
            };
            let piece;
            (piece, chunk) = chunk.split_at(mark.map_or(chunk.len(), |mark| mark + 1));
            if self.key_rests != [None; 2] || self.value.is_some() {
                self.keep(piece);
            }
            match piece[piece.len() - 1] {
                _ if is_escaped => {}
                b'\\' if self.in_string => self.is_escaped = true,
                b'"' if self.in_string => self.in_string = false,
                _ if self.in_string => {}
                b'"' => {
                    (self.in_string, self.key_rests) =
                        (true, USAGE_KEYS.map(|key| (self.depth == 1).then_some(&key[1..])))
                }
                b'{' => {
                    self.depth += 1;
                    if std::mem::take(&mut self.key_rests).into_iter().flatten().any(<[u8]>::is_empty) {
                        self.value = Some(Vec::with_capacity(256));
                        self.keep(b"{");
                    }
                }
                b'}' => {
                    self.depth = self.depth.saturating_sub(1);
                    let value = self.value.take_if(|_| self.depth == 1);
                    usage = value.map(|value| ReportedUsage::from_object(&value)).or(usage);
                }
                _ => {}
            }
        }
        usage
    }

    fn keep(&mut self, piece: &[u8]) {
        if self.in_string {
            self.key_rests = self.key_rests.map(|rest| rest?.strip_prefix(piece));
        }
        self.value.take_if(|value| value.len() + piece.len() > USAGE_BYTES);
        if let Some(value) = &mut self.value {
            value.extend_from_slice(piece);
        }
    }
}
