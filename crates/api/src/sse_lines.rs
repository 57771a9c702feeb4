//! Cuts a stream of server-sent events into lines that keep their bytes, for a proxy to look at or edit.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::limits;

/// Invariant: the lines, joined, are the chunks, joined.
#[derive(Debug, Default)]
pub struct SseLines {
    unfinished: BytesMut,
}

/// A line and the byte that ends it. The `\n` of a `\r\n` is a line of its own.
#[derive(Debug)]
pub struct SseLine(pub Bytes);

impl SseLines {
    /// The lines that `chunk` completes. One that passes [`limits::EVENT_BYTES`] comes out in pieces.
    pub fn push(&mut self, chunk: &Bytes) -> Vec<SseLine> {
        let ends_line = |byte: &u8| matches!(byte, b'\n' | b'\r');
        let mut lines = Vec::new();
        for piece in chunk.split_inclusive(ends_line) {
            let complete = piece.last().is_some_and(ends_line);
            if complete && self.unfinished.is_empty() {
                lines.push(SseLine(chunk.slice_ref(piece)));
                continue;
            }
            self.unfinished.extend_from_slice(piece);
            if complete || self.unfinished.len() > limits::EVENT_BYTES {
                lines.extend(self.finish());
            }
        }
        lines
    }

    /// The last line of a stream that did not end it.
    pub fn finish(&mut self) -> Option<SseLine> {
        (!self.unfinished.is_empty()).then(|| SseLine(self.unfinished.split().freeze()))
    }
}

impl SseLine {
    /// The value of a `data:` line, less the space around it.
    pub fn data(&self) -> Option<Bytes> {
        self.data_range().map(|range| self.0.slice(range))
    }

    /// This line with `data` in place of its own.
    pub fn with_data(&self, data: &[u8]) -> Self {
        let Range { start, end } = self.data_range().unwrap_or_default();
        Self([&self.0[..start], data, &self.0[end..]].concat().into())
    }

    fn data_range(&self) -> Option<Range<usize>> {
        let data = self.0.strip_prefix(b"data:")?.trim_ascii_start();
        let start = self.0.len() - data.len();
        Some(start..start + data.trim_ascii_end().len())
    }
}
