//! Keeps an [`AccessRecord`] of each request to an HTTP app.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use axum::routing::Route;
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method};
use http_body::{Body as _, Frame, SizeHint};
use kvloom_api::RequestNotes;
use tower::Service;
use tower::layer::layer_fn;

use super::AccessRecord;

/// The other end of a request's connection, in its extensions.
#[derive(Clone, Copy)]
pub(crate) struct ClientAddress(pub IpAddr);

/// Records the routes that `app` has so far. A request that is being recorded already passes untouched.
pub(crate) fn record_requests<S: Clone + Send + Sync + 'static>(app: axum::Router<S>) -> axum::Router<S> {
    app.layer(layer_fn(Recording))
}

/// Written out because `axum::middleware::from_fn` clones and boxes the route for every request.
#[derive(Clone)]
struct Recording(Route);

impl Service<Request> for Recording {
    type Response = Response;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Service::<Request>::poll_ready(&mut self.0, cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        if request.extensions().get::<RequestNotes>().is_some() {
            return Box::pin(self.0.call(request));
        }
        let (mut head, body) = request.into_parts();
        let mut record = AccessRecord::start(&head.method, head.uri.path(), &mut head.headers);
        record.client = head.extensions.get().map(|ClientAddress(address)| *address);
        head.extensions.insert(record.notes.clone());
        head.extensions.insert(record.tenant.clone());
        let wants_body = head.method != Method::HEAD;
        let response = self.0.call(Request::from_parts(head, body));
        Box::pin(async move {
            let (mut head, body) = response.await?.into_parts();
            record.answered(head.status, &head.headers, head.extensions.remove());
            let unsent =
                if wants_body { body.size_hint().exact().or_else(|| content_length(&head.headers)) } else { Some(0) };
            Ok(Response::from_parts(head, Body::new(RecordedBody { body, unsent, record })))
        })
    }
}

fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

struct RecordedBody {
    body: Body,
    /// The bytes that remain, if the length is known. The server drops such a body without reading to its end.
    unsent: Option<u64>,
    record: AccessRecord,
}

impl http_body::Body for RecordedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if let Some(chunk) = frame.data_ref() => {
                self.unsent = self.unsent.map(|unsent| unsent.saturating_sub(chunk.len() as u64));
                self.record.sent(chunk);
            }
            Some(Ok(_)) => {}
            Some(Err(_)) => self.record.failed(),
            None => self.record.completed(),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for RecordedBody {
    fn drop(&mut self) {
        if self.unsent == Some(0) || self.body.is_end_stream() {
            self.record.completed();
        }
    }
}
