//! Bodies in transit: a request's is read whole, a reply's streams through.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kvloom_api::ApiError;
use kvloom_route::InFlight;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn read_capped(mut body: Body, cap: usize) -> Result<Bytes, ApiError> {
    if http_body::Body::size_hint(&body).lower() <= cap as u64 {
        match Limited::new(&mut body, cap).collect().await {
            Ok(collected) => return Ok(collected.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => {}
            Err(error) => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, format!("Cannot read the request body: {error}.")));
            }
        }
    }
    // Many clients read nothing until they have sent everything, and would see a reset in place of the answer.
    let drain = async { while let Some(Ok(_)) = body.frame().await {} };
    _ = tokio::time::timeout(DRAIN_TIMEOUT, drain).await;
    Err(ApiError::too_large(cap))
}

/// A worker's reply, which owns the request's load: a client that hangs up mid-stream gives it back too.
pub(crate) struct CountedBody {
    pub body: Body,
    pub in_flight: InFlight,
}

impl http_body::Body for CountedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.in_flight.prefilled();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
