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
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use kvloom_api::{ReplyObserver, ReportedUsage, sse};
use kvloom_net::upstream::SendError;
use kvloom_route::{Ending, Usage};

use crate::Leg;

/// How a reply shows that its prompt has been computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstToken {
    /// The client asked for a stream.
    InStream,
    /// The reply has only the one token.
    WithReply,
    /// The reply comes when its last token has been generated.
    Unseen,
}

/// A mark in the extensions of a good reply. Whoever reads its events may find that the worker has failed after all.
#[derive(Clone, Default)]
pub struct Blame(Arc<AtomicBool>);

impl Blame {
    /// Counts if the body has not been dropped yet.
    pub fn lay(&self) {
        self.0.store(true, Relaxed);
    }
}

/// Tells `leg` how a request went, and hands it to the body of a good reply. That waits for the first bytes: until
/// they have come, the client has seen nothing and another worker can be tried.
pub async fn watch(
    sent: Result<Response, SendError>,
    mut leg: Leg,
    first_token: FirstToken,
) -> Result<Response, SendError> {
    let (mut head, rest) = sent.inspect_err(|error| leg.not_answered(error))?.into_parts();
    if !head.status.is_success() {
        leg.note_reply(Some(head.status), true);
        if is_workers_fault(head.status) {
            leg.set_ending(Ending::Failed);
        }
        return Ok(Response::from_parts(head, rest));
    }
    let observer = ReplyObserver::new(first_token == FirstToken::InStream || sse::is_stream(&head.headers));
    let (status, blame) = (head.status, Blame::default());
    let mut body = WatchedBody { first: None, rest, status, has_ended: false, leg, observer, first_token, blame };
    if first_token == FirstToken::InStream {
        head.extensions.insert(body.blame.clone());
    }
    let first = body.frame().await.transpose().map_err(|error| SendError::Failed(error.to_string()))?;
    body.first = first.and_then(|frame| frame.into_data().ok());
    Ok(Response::from_parts(head, Body::new(body)))
}

/// 501 refuses a feature, as every worker would.
pub fn is_workers_fault(status: StatusCode) -> bool {
    status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED
}

/// Whether another worker might answer otherwise.
pub fn is_worth_retrying(status: StatusCode) -> bool {
    is_workers_fault(status) || status == StatusCode::TOO_MANY_REQUESTS
}

/// A reply's body that owns the request's leg, so a client that hangs up mid-stream gives that back too.
struct WatchedBody {
    first: Option<Bytes>,
    rest: Body,
    status: StatusCode,
    /// Whether `rest` has been read to its end.
    has_ended: bool,
    leg: Leg,
    observer: ReplyObserver,
    first_token: FirstToken,
    blame: Blame,
}

/// What the router learns from a worker's usage. Repaired tokens of spans are no sign that the cache lacked anything,
/// so they count as cached.
pub fn served(usage: ReportedUsage) -> Ending {
    let cached = usage.cached_tokens.map(|cached| cached.saturating_add(usage.recomputed_tokens.unwrap_or(0)));
    let output = usage.completion_tokens.unwrap_or(0);
    Ending::Served(usage.prompt_tokens.map(|prompt| Usage { prompt, cached, output }))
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
            Some(Ok(frame)) if let Some(chunk) = frame.data_ref() => {
                self.leg.note_chunk(chunk);
                if self.observer.observe(chunk) && self.first_token != FirstToken::Unseen {
                    self.leg.first_token();
                }
            }
            Some(Err(_)) => self.blame.lay(),
            Some(Ok(_)) => {}
            None => self.has_ended = true,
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
            self.leg.set_ending(Ending::Failed);
        } else if let Some(usage) = self.observer.finish() {
            self.leg.set_ending(served(usage));
            self.leg.repaired(usage.recomputed_tokens.unwrap_or(0));
        }
        let is_complete = self.has_ended || self.is_end_stream() || self.observer.is_complete();
        self.leg.note_reply(Some(self.status), is_complete);
    }
}
