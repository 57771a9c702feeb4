//! Cuts a stream of server-sent events into whole events that keep their bytes, for a proxy to read or edit.
//!
//! A *batch* is a run of whole events. Every function here takes time in proportion to the bytes that it is given.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use memchr::{memchr2, memchr2_iter};

use crate::limits;

pub const CONTENT_TYPE: &str = "text/event-stream";

/// Whether a message's headers say that its body is an event stream.
pub fn is_stream(headers: &http::HeaderMap) -> bool {
    headers.get(http::header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(CONTENT_TYPE.as_bytes()))
}

/// Turns a body's chunks into batches. Invariant: the batches, joined, are the chunks, joined.
#[derive(Debug, Default)]
pub struct Splitter {
    unfinished: BytesMut,
}

/// An event passed [`limits::EVENT_BYTES`]. This holds all bytes that the splitter had not yet returned.
#[derive(Debug, thiserror::Error)]
#[error("an event is longer than {} bytes", limits::EVENT_BYTES)]
pub struct EventTooLong(pub Bytes);

impl Splitter {
    /// The batch of events that `chunk` completes, which may be empty. A chunk of whole events is not copied.
    pub fn push(&mut self, mut chunk: Bytes) -> Result<Bytes, EventTooLong> {
        let batch = if self.unfinished.is_empty() {
            let end = event_ends(&chunk, 0).next_back().unwrap_or(0);
            self.unfinished.extend_from_slice(&chunk[end..]);
            chunk.truncate(end);
            chunk
        } else {
            let searched = self.unfinished.len();
            self.unfinished.extend_from_slice(&chunk);
            // Splitting off even nothing would share the buffer, and each later chunk would then copy all of it.
            let end = event_ends(&self.unfinished, searched).next_back();
            end.map_or_else(Bytes::new, |end| self.unfinished.split_to(end).freeze())
        };
        if self.unfinished.len() > limits::EVENT_BYTES {
            return Err(EventTooLong([batch, self.finish()].concat().into()));
        }
        Ok(batch)
    }

    /// As [`Self::push`], but an event that is too long comes out in pieces.
    pub fn push_lenient(&mut self, chunk: Bytes) -> Bytes {
        self.push(chunk).unwrap_or_else(|EventTooLong(piece)| piece)
    }

    /// The last event of a stream that ended without a blank line, or nothing.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.unfinished).freeze()
    }
}

/// The offsets past `from` at which blank lines end.
fn event_ends(text: &[u8], from: usize) -> impl DoubleEndedIterator<Item = usize> {
    let line_ends = memchr2_iter(b'\n', b'\r', &text[from..]).map(move |offset| from + offset + 1);
    line_ends.filter(|&end| matches!(text[..end], [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] | [.., b'\r', b'\r']))
}

/// The events of a batch, each with its blank line. Invariant: the events, joined, are the batch.
pub fn events(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = event_ends(batch, 0).chain([batch.len()]);
    ends.map(move |end| &batch[std::mem::replace(&mut start, end)..end]).filter(|event| !event.is_empty())
}

/// The value of each `data:` line of a batch, less the space around it. The inference APIs write one for each event.
pub fn data(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
    data_ranges(batch).map(|range| &batch[range])
}

/// The batch with each value of a `data:` line replaced by what `edit` gives for it, if that gives anything.
pub fn edit_data(batch: &Bytes, mut edit: impl FnMut(Bytes) -> Option<Bytes>) -> Bytes {
    let (mut edited, mut copied) = (Vec::new(), 0);
    for range in data_ranges(batch) {
        if let Some(data) = edit(batch.slice(range.clone())) {
            edited.extend_from_slice(&batch[copied..range.start]);
            edited.extend_from_slice(&data);
            copied = range.end;
        }
    }
    if copied == 0 {
        return batch.clone();
    }
    edited.extend_from_slice(&batch[copied..]);
    edited.into()
}

fn data_ranges(batch: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut next_line = 0;
    std::iter::from_fn(move || {
        while next_line < batch.len() {
            let start = next_line;
            let end = memchr2(b'\n', b'\r', &batch[start..]).map_or(batch.len(), |length| start + length);
            next_line = end + 1;
            if let Some(value) = batch[start..end].strip_prefix(b"data:").map(<[u8]>::trim_ascii_start) {
                let start = end - value.len();
                return Some(start..start + value.trim_ascii_end().len());
            }
        }
        None
    })
}
