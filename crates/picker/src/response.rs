//! A response on its way back through the picker.

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use kvloom_api::{ApiType, ReplyObserver, sse};
use kvloom_fleet::body::{is_workers_fault, served};
use kvloom_fleet::discovery::Restorer;
use kvloom_route::Ending;

use crate::request::Head;

/// More of an unstreamed reply than this is passed on before its end.
const HELD_BYTES: usize = 4 << 20;

pub(crate) struct Relay {
    pub status: StatusCode,
    pub bytes: usize,
    pub restorer: Option<Restorer>,
    pub is_streamed: bool,
    shows_first_token: bool,
    observer: ReplyObserver,
    held: BytesMut,
}

impl Relay {
    /// `api` and `is_streamed` are the request's.
    pub(crate) fn new(head: &Head, api: Option<ApiType>, is_streamed: bool, restorer: Option<Restorer>) -> Self {
        let status = head.status.unwrap_or(StatusCode::OK);
        let shows_first_token = api.is_some() && is_streamed && status.is_success();
        let is_streamed = is_streamed || sse::is_stream(&head.headers);
        let observer = ReplyObserver::new(is_streamed);
        Self { status, bytes: 0, restorer, is_streamed, shows_first_token, observer, held: BytesMut::new() }
    }

    /// Returns whether the chunk shows the first token.
    pub(crate) fn look_at(&mut self, chunk: &Bytes) -> bool {
        self.bytes += chunk.len();
        self.observer.observe(chunk) && self.shows_first_token
    }

    /// What to pass on now.
    pub(crate) fn push(&mut self, mut chunk: Bytes, is_last: bool) -> Option<Bytes> {
        if !self.is_streamed {
            self.held.extend_from_slice(&chunk);
            chunk = (is_last || self.held.len() > HELD_BYTES).then(|| self.held.split().freeze())?;
        }
        Some(self.restorer.as_mut().map_or_else(|| chunk.clone(), |restorer| restorer.push(&chunk, is_last)))
    }

    /// Whether the client may hang up without cancelling anything.
    pub(crate) fn is_complete(&self) -> bool {
        !self.status.is_success() || self.observer.is_complete()
    }

    pub(crate) fn ending(&mut self) -> Ending {
        match self.status {
            status if is_workers_fault(status) => Ending::Failed,
            status if status.is_success() => self.observer.finish().map_or(Ending::Served(None), served),
            _ => Ending::Abandoned,
        }
    }
}
