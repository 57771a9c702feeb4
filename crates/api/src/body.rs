//! Reading a request's body within a size limit.

use std::time::Duration;

use axum_core::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::{BodyExt, LengthLimitError, Limited};

use crate::ApiError;

const DISCARD_TIME: Duration = Duration::from_secs(5);

/// The whole body, or a 413 as soon as it is known to pass `limit` bytes.
pub async fn read_body(mut body: Body, limit: usize) -> Result<Bytes, ApiError> {
    if body.size_hint().lower() <= limit as u64 {
        match Limited::new(&mut body, limit).collect().await {
            Ok(collected) => return Ok(collected.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => {}
            Err(error) => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, format!("Cannot read the request body: {error}.")));
            }
        }
    }
    // Most clients send the whole body before they read, so closing on them would show a reset in place of the 413.
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
    Err(ApiError::too_large(limit))
}
