//! A body, read in whole server-sent events.

use axum::body::Body;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use kvloom_api::{JsonObject, limits};
use kvloom_fleet::body::Blame;
use memchr::memchr_iter;

#[derive(Default)]
pub(super) struct Events {
    body: Body,
    is_over: bool,
    blame: Blame,
    /// Whole events that have been read and not taken.
    ready: Bytes,
    unfinished: BytesMut,
}

impl Events {
    /// Takes the response's body.
    pub(super) fn of(response: &mut Response) -> Self {
        let blame = response.extensions_mut().remove().unwrap_or_default();
        Self { body: std::mem::take(response.body_mut()), blame, ..Self::default() }
    }

    /// Gives the worker's ticket back, as failed.
    pub(super) fn give_up(&mut self) {
        self.blame.lay();
        *self = Self::default();
    }

    /// One or more whole events. The error is why the body broke off, or `None` at its proper end.
    pub(super) async fn next_batch(&mut self) -> Result<Bytes, Option<String>> {
        while self.ready.is_empty() {
            match if self.is_over { None } else { self.body.frame().await } {
                Some(Ok(frame)) => self.push(frame.into_data().unwrap_or_default())?,
                Some(Err(error)) => return Err(Some(error.to_string())),
                None => {
                    (self.is_over, self.ready) = (true, self.unfinished.split().freeze());
                    // A last event may lack its blank line, but not its end.
                    let is_cut =
                        |data: &[u8]| data.starts_with(b"{") && JsonObject::parse(data.to_vec().into()).is_err();
                    if self.ready.is_empty() || data(&self.ready).is_some_and(is_cut) {
                        return Err(None);
                    }
                }
            }
        }
        Ok(std::mem::take(&mut self.ready))
    }

    pub(super) async fn next_event(&mut self) -> Option<Bytes> {
        let mut batch = self.next_batch().await.ok()?;
        let length = split(&batch).next()?.len();
        self.put_back(batch.split_off(length));
        Some(batch)
    }

    /// `events` are the end of the last batch.
    pub(super) fn put_back(&mut self, events: Bytes) {
        self.ready = events;
    }

    fn push(&mut self, mut chunk: Bytes) -> Result<(), String> {
        if self.unfinished.is_empty() {
            let whole = ends(&chunk, 0).next_back().unwrap_or(0);
            self.ready = chunk.split_to(whole);
            self.unfinished.extend_from_slice(&chunk);
        } else {
            let known = self.unfinished.len();
            self.unfinished.extend_from_slice(&chunk);
            // Splitting off even nothing would share the buffer, and each later chunk would then copy all of it.
            let whole = ends(&self.unfinished, known).next_back();
            self.ready = whole.map_or_else(Bytes::new, |whole| self.unfinished.split_to(whole).freeze());
        }
        if self.unfinished.len() > limits::EVENT_BYTES {
            return Err(format!("an event is longer than {} bytes", limits::EVENT_BYTES));
        }
        Ok(())
    }
}

/// The offsets past `from` at which blank lines end.
fn ends(text: &[u8], from: usize) -> impl DoubleEndedIterator<Item = usize> {
    let line_ends = memchr_iter(b'\n', &text[from..]).map(move |offset| from + offset + 1);
    line_ends.filter(|&end| text[..end].ends_with(b"\n\n") || text[..end].ends_with(b"\n\r\n"))
}

/// Invariant: the events, joined, are the batch.
pub(super) fn split(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let events = ends(batch, 0).chain([batch.len()]).map(move |end| &batch[std::mem::replace(&mut start, end)..end]);
    events.filter(|event| !event.is_empty())
}

/// An event's data, which these APIs write on one line. A comment has none.
pub(super) fn data(event: &[u8]) -> Option<&[u8]> {
    let starts = [0].into_iter().chain(memchr_iter(b'\n', event).map(|end| end + 1));
    let rest = starts.into_iter().find_map(|start| event[start..].strip_prefix(b"data:"))?;
    Some(rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())].trim_ascii())
}

/// The event with its data edited, if that is an object.
pub(super) fn edit_data(event: &[u8], edit: impl FnOnce(&mut JsonObject)) -> Vec<u8> {
    let parsed = data(event).and_then(|data| Some((data, JsonObject::parse(data.to_vec().into()).ok()?)));
    let Some((data, mut object)) = parsed else { return event.to_vec() };
    edit(&mut object);
    let start = data.as_ptr().addr() - event.as_ptr().addr();
    [&event[..start], &object.to_bytes(), &event[start + data.len()..]].concat()
}
