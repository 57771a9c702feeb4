//! A body, read in whole server-sent events.

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use kvloom_api::JsonObject;
use kvloom_api::sse::{self, Splitter};
use kvloom_fleet::body::Blame;

#[derive(Default)]
pub(super) struct Events {
    body: Body,
    is_over: bool,
    blame: Blame,
    /// Whole events that have been read and not taken.
    ready: Bytes,
    splitter: Splitter,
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
                Some(Ok(frame)) => {
                    self.ready =
                        self.splitter.push(frame.into_data().unwrap_or_default()).map_err(|error| error.to_string())?;
                }
                Some(Err(error)) => return Err(Some(error.to_string())),
                None => {
                    (self.is_over, self.ready) = (true, self.splitter.finish());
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
        let length = sse::events(&batch).next()?.len();
        self.put_back(batch.split_off(length));
        Some(batch)
    }

    /// `events` are the end of the last batch.
    pub(super) fn put_back(&mut self, events: Bytes) {
        self.ready = events;
    }
}

/// An event's data, which these APIs write on one line. A comment has none.
pub(super) fn data(event: &[u8]) -> Option<&[u8]> {
    sse::data(event).next()
}
