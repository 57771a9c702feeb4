//! A reply's body, which streams through while the router looks on.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use kvloom_api::ApiType;
use kvloom_net::upstream::SendError;
use kvloom_route::Ending;
use memchr::memmem;

use crate::ticket::Ticket;
use crate::usage::{last_repaired, last_usage};

/// How far from a reply's end its usage is looked for.
const TAIL_BYTES: usize = 2048;

/// How a reply shows that its prompt has been computed.
#[derive(Clone, Copy)]
pub enum FirstToken {
    InStream(ApiType),
    /// The reply has only the one token.
    WithReply,
    Unseen,
}

impl FirstToken {
    /// The text to wait for. Two of the APIs open their streams before the prompt is computed.
    fn sign(self) -> Option<&'static str> {
        match self {
            Self::InStream(ApiType::Chat | ApiType::Completions | ApiType::Generate) => Some("data:"),
            Self::InStream(ApiType::Responses) => Some("response.output_item"),
            Self::InStream(ApiType::Messages) => Some("content_block"),
            Self::WithReply => Some(""),
            Self::Unseen => None,
        }
    }
}

/// In the extensions of a good reply. Whoever reads its events may find that the worker has failed after all.
#[derive(Clone, Default)]
pub struct Blame(Arc<AtomicBool>);

impl Blame {
    /// Counts if the body has not been dropped yet.
    pub fn lay(&self) {
        self.0.store(true, Relaxed);
    }
}

/// Tells `ticket` how a request went, and hands it to the body of a good reply. That waits for the first bytes: until
/// they have come, the client has seen nothing and another worker can be tried.
pub async fn watch(
    sent: Result<Response, SendError>,
    mut ticket: Ticket,
    first_token: FirstToken,
) -> Result<Response, SendError> {
    let (mut head, rest) = sent.inspect_err(|error| ticket.not_answered(error))?.into_parts();
    if !head.status.is_success() {
        if is_workers_fault(head.status) {
            ticket.set_ending(Ending::Failed);
        }
        return Ok(Response::from_parts(head, rest));
    }
    let mut body = WatchedBody { first: None, rest, ticket, tail: Tail::new(first_token), blame: Blame::default() };
    if let FirstToken::InStream(_) = first_token {
        head.extensions.insert(body.blame.clone());
    }
    let first = body.frame().await.transpose().map_err(|error| SendError::Failed(error.to_string()))?;
    body.first = first.and_then(|frame| frame.into_data().ok());
    Ok(Response::from_parts(head, Body::new(body)))
}

fn is_error(data: &[u8]) -> bool {
    data.trim_ascii_start().starts_with(br#"{"error""#)
}

/// 501 refuses a feature, as every worker would.
pub fn is_workers_fault(status: StatusCode) -> bool {
    status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED
}

/// It owns the request's ticket, so a client that hangs up mid-stream gives that back too.
struct WatchedBody {
    first: Option<Bytes>,
    rest: Body,
    ticket: Ticket,
    tail: Tail,
    blame: Blame,
}

/// The end of what a reply has said so far.
pub struct Tail {
    text: Vec<u8>,
    /// The text that will show the first token, until it has.
    awaited: Option<&'static str>,
}

impl Tail {
    pub fn new(first_token: FirstToken) -> Self {
        Self { text: Vec::new(), awaited: first_token.sign() }
    }

    /// Returns whether `data` shows the first token.
    pub fn look_at(&mut self, data: &[u8]) -> bool {
        let skipped = if self.awaited.is_some() { 0 } else { data.len().saturating_sub(TAIL_BYTES) };
        self.text.extend_from_slice(&data[skipped..]);
        let has = |text: &str| memmem::find(&self.text, text.as_bytes());
        let is_token = |sign: &mut &str| has(sign).is_some_and(|at| !is_error(&self.text[at + sign.len()..]));
        let is_first = self.awaited.take_if(is_token).is_some();
        if self.text.len() > 2 * TAIL_BYTES {
            self.text.drain(..self.text.len() - TAIL_BYTES);
        }
        is_first
    }

    /// `None` until the reply has shown that its prompt was computed.
    pub fn ending(&self) -> Option<Ending> {
        (self.awaited.is_none() && !self.text.is_empty()).then(|| Ending::Served(last_usage(&self.text)))
    }
}

impl http_body::Body for WatchedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(Frame::data(first))));
        }
        let frame = ready!(Pin::new(&mut self.rest).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if self.tail.look_at(frame.data_ref().map_or(&[], |data| data)) => {
                self.ticket.first_token()
            }
            Some(Err(_)) => self.blame.lay(),
            Some(Ok(_)) | None => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().map_or(0, |first| first.len() as u64);
        self.rest.size_hint().exact().map(|rest| SizeHint::with_exact(first + rest)).unwrap_or_default()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        if self.blame.0.load(Relaxed) {
            self.ticket.set_ending(Ending::Failed);
        } else if let Some(ending) = self.tail.ending() {
            self.ticket.set_ending(ending);
            self.ticket.repaired(last_repaired(&self.tail.text));
        }
    }
}
