//! A response on its way back through the picker.

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use kvloom_api::ApiType;
use kvloom_fleet::body::{FirstToken, Tail, is_workers_fault};
use kvloom_fleet::discovery::Restorer;
use kvloom_route::Ending;

use crate::request::Head;

/// More of an unstreamed reply than this is passed on before its end.
const HELD_BYTES: usize = 4 << 20;

pub(crate) struct Relay {
    pub status: StatusCode,
    pub bytes: usize,
    pub restorer: Option<Restorer>,
    is_streamed: bool,
    tail: Tail,
    held: BytesMut,
}

impl Relay {
    /// `api` and `is_streamed` are the request's.
    pub(crate) fn new(head: &Head, api: Option<ApiType>, is_streamed: bool, restorer: Option<Restorer>) -> Self {
        let kind = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let status = head.status.unwrap_or(StatusCode::OK);
        let first_token = match api.filter(|_| is_streamed && status.is_success()) {
            Some(api) => FirstToken::InStream(api),
            None => FirstToken::Unseen,
        };
        let is_streamed = is_streamed || kind.contains("text/event-stream");
        Self { status, bytes: 0, restorer, is_streamed, tail: Tail::new(first_token), held: BytesMut::new() }
    }

    /// Returns whether the chunk shows the first token.
    pub(crate) fn look_at(&mut self, chunk: &[u8]) -> bool {
        self.bytes += chunk.len();
        self.tail.look_at(chunk)
    }

    /// What to pass on now.
    pub(crate) fn push(&mut self, mut chunk: Bytes, is_last: bool) -> Option<Bytes> {
        if !self.is_streamed {
            self.held.extend_from_slice(&chunk);
            chunk = (is_last || self.held.len() > HELD_BYTES).then(|| self.held.split().freeze())?;
        }
        Some(self.restorer.as_mut().map_or_else(|| chunk.clone(), |restorer| restorer.push(&chunk, is_last)))
    }

    pub(crate) fn ending(&self) -> Ending {
        match self.status {
            status if is_workers_fault(status) => Ending::Failed,
            status if status.is_success() => self.tail.ending().unwrap_or(Ending::Served(None)),
            _ => Ending::Abandoned,
        }
    }
}
