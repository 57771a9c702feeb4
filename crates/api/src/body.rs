//! Reading a request's body within a size limit.

use std::time::Duration;

use axum_core::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::ApiError;

const MAX_PAUSE: Duration = Duration::from_secs(60);
const DISCARD_TIME: Duration = Duration::from_secs(5);

/// The whole body, or a 413 as soon as it is known to pass `limit` bytes.
pub async fn read_body(mut body: Body, limit: usize) -> Result<Bytes, ApiError> {
    if body.size_hint().lower() <= limit as u64 {
        let (mut pieces, mut length) = (Vec::new(), 0);
        while length <= limit {
            let Some(piece) = next_piece(&mut body).await? else { return Ok(join(pieces)) };
            length += piece.len();
            pieces.push(piece);
        }
    }
    // Most clients send the whole body before they read, so closing on them would show a reset in place of the 413.
    tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
    Err(ApiError::too_large(limit))
}

async fn next_piece(body: &mut Body) -> Result<Option<Bytes>, ApiError> {
    let stalled =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("The request body stopped for {MAX_PAUSE:?}."));
    let broken = |error| ApiError::new(StatusCode::BAD_REQUEST, format!("Cannot read the request body: {error}."));
    let frame = timeout(MAX_PAUSE, body.frame()).await.map_err(stalled)?.transpose().map_err(broken)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn join(pieces: Vec<Bytes>) -> Bytes {
    <[Bytes; 1]>::try_from(pieces).map_or_else(|pieces| pieces.concat().into(), |[only]| only)
}
