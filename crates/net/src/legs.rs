//! A span for each leg of a request, from sending it to the last byte of its reply.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;
use http_body_util::BodyExt;
use kvloom_disagg::{Address, LeaseRelease, Link, SendError};
use kvloom_trace::Span;

use crate::Upstream;

/// The name of the span in which a request waits for the scheduler to choose its workers.
pub const QUEUE_SPAN: &str = "router.queue";

/// What a worker is asked to do for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Encode,
    Prefill,
    Decode,
}

impl Stage {
    pub fn name(self) -> &'static str {
        self.span_name().trim_start_matches("leg.")
    }

    fn span_name(self) -> &'static str {
        match self {
            Self::Encode => "leg.encode",
            Self::Prefill => "leg.prefill",
            Self::Decode => "leg.decode",
        }
    }
}

/// Hands `value` to the body of `response`, which drops it when it ends.
pub fn held_by_body<T: Send + 'static>(response: Response, value: T) -> Response {
    let hold = move |error| {
        let _held = &value;
        error
    };
    response.map(|body| Body::new(body.map_err(hold)))
}

impl Upstream {
    /// As [`Self::send`], under a span that the worker's own spans hang from.
    pub async fn send_leg(&self, stage: Stage, mut request: Request<Bytes>) -> Result<Response, SendError> {
        let mut span = Span::client(stage.span_name(), request.headers_mut());
        let sent = self.send(request).await;
        if !span.is_recording() {
            return sent;
        }
        span.set_text("kvloom.worker", self.name());
        let response = sent.inspect_err(|_| span.fail("the worker did not answer"))?;
        span.set_count("http.response.status_code", response.status().as_u16().into());
        if !response.status().is_success() {
            span.fail("the worker refused the leg");
        }
        Ok(held_by_body(response, span))
    }

    /// A link on which each request is a leg of `stage`.
    pub fn for_stage(self: Arc<Self>, stage: Stage) -> Arc<dyn Link> {
        Arc::new(StageLink(self, stage))
    }
}

struct StageLink(Arc<Upstream>, Stage);

impl Link for StageLink {
    fn address(&self) -> Address {
        self.0.address()
    }

    fn rank(&self) -> Option<usize> {
        self.0.rank()
    }

    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(self.0.send_leg(self.1, request))
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.0.send_to_port(port, request)
    }

    fn release(&self, lease: LeaseRelease) -> BoxFuture<'_, Result<Response, SendError>> {
        self.0.release(lease)
    }
}
