//! Reading a request's body within limits on its size, on the size of all bodies in flight, and on its pauses.

mod budget;
mod encoding;
mod storage;

use std::time::Duration;

use axum_core::body::Body;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

pub use self::budget::{BodyBudget, BodyBuffer, Reservation, edited_body};
use crate::ApiError;

const MAX_PAUSE: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(5);

/// A request extension: how long the client may take over the whole body.
#[derive(Clone, Copy, Debug)]
pub struct BodyTimeout(pub Duration);

/// The whole body as [`BodyBuffer::finish`] gives it, or an error as soon as it is known to pass `limit` or `budget`.
pub async fn read_body(
    head: &mut http::request::Parts,
    body: Body,
    limit: usize,
    budget: &BodyBudget,
) -> Result<Bytes, ApiError> {
    let longest = head.extensions.get().map_or(Duration::MAX, |&BodyTimeout(longest)| longest);
    let read = timeout(longest, receive(&mut head.headers, body, BodyBuffer::new(limit, budget))).await;
    read.map_err(|_| timed_out(format!("The request body did not arrive within {longest:?}.")))?
}

async fn receive(headers: &mut HeaderMap, mut body: Body, mut buffer: BodyBuffer) -> Result<Bytes, ApiError> {
    let mut room = buffer.declare(body.size_hint().lower().try_into().unwrap_or(usize::MAX));
    while room.is_ok() {
        let Some(piece) = next_piece(&mut body).await? else { return buffer.finish(headers).await };
        room = buffer.push(piece);
    }
    // Most clients send the whole body before they read, so closing on them would show a reset in place of the error.
    tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
    room.map(|()| Bytes::new())
}

async fn next_piece(body: &mut Body) -> Result<Option<Bytes>, ApiError> {
    let stalled = |_| timed_out(format!("The request body stopped for {MAX_PAUSE:?}."));
    let broken = |error| ApiError::new(StatusCode::BAD_REQUEST, format!("Cannot read the request body: {error}."));
    let frame = timeout(MAX_PAUSE, body.frame()).await.map_err(stalled)?.transpose().map_err(broken)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn timed_out(message: String) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
}
