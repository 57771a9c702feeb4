//! Ends the requests to a worker that has frozen, whose connections would otherwise stay open for ever.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

use crate::upstream::SendError;

const CAUSE: &str = "it has stopped answering";

#[derive(Clone, Debug, Default)]
pub(crate) struct Lifeline(Arc<Notify>);

impl Lifeline {
    /// Fails every exchange that has begun, but for those that have moved since the last cut.
    pub(crate) fn cut(&self) {
        self.0.notify_waiters();
    }

    fn next_cut(&self) -> Pin<Box<OwnedNotified>> {
        Box::pin(self.0.clone().notified_owned())
    }

    pub(crate) async fn hold(
        &self,
        exchange: impl Future<Output = Result<Response, SendError>>,
    ) -> Result<Response, SendError> {
        let mut cut = self.next_cut();
        tokio::select! {
            biased;
            sent = exchange => Ok(sent?.map(|body| Body::new(HeldBody { body, cut, lifeline: self.clone(), has_moved: false }))),
            () = &mut cut => Err(SendError::Failed(CAUSE.to_owned())),
        }
    }
}

struct HeldBody {
    body: Body,
    lifeline: Lifeline,
    cut: Pin<Box<OwnedNotified>>,
    has_moved: bool,
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if let frame @ Poll::Ready(_) = Pin::new(&mut self.body).poll_frame(cx) {
            self.has_moved = true;
            return frame;
        }
        loop {
            ready!(self.cut.as_mut().poll(cx));
            if !std::mem::take(&mut self.has_moved) {
                return Poll::Ready(Some(Err(axum::Error::new(CAUSE))));
            }
            self.cut = self.lifeline.next_cut();
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
