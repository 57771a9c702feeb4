//! Ends the requests to a worker that has frozen, whose connections would otherwise stay open for ever.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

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
    /// Fails every exchange that has begun. Later ones are not affected.
    pub(crate) fn cut(&self) {
        self.0.notify_waiters();
    }

    pub(crate) async fn hold(
        &self,
        exchange: impl Future<Output = Result<Response, SendError>>,
    ) -> Result<Response, SendError> {
        let mut cut = Box::pin(self.0.clone().notified_owned());
        tokio::select! {
            biased;
            sent = exchange => Ok(sent?.map(|body| Body::new(HeldBody { body, cut }))),
            () = &mut cut => Err(SendError::Failed(CAUSE.to_owned())),
        }
    }
}

struct HeldBody {
    body: Body,
    cut: Pin<Box<OwnedNotified>>,
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        match Pin::new(&mut self.body).poll_frame(cx) {
            Poll::Pending => self.cut.as_mut().poll(cx).map(|()| Some(Err(axum::Error::new(CAUSE)))),
            ready => ready,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
