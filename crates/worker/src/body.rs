//! Reads a request body within a size limit.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use kvloom_api::ApiError;

const DISCARD_TIME: Duration = Duration::from_secs(5);

pub(crate) async fn read(body: Body, limit: usize) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    let mut chunks = body.into_data_stream();
    if declared > limit as u64 {
        return Err(refuse(chunks, limit));
    }
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("The request body could not be read: {error}."))
        })?;
        if bytes.len() + chunk.len() > limit {
            return Err(refuse(chunks, limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// Most clients send the whole body before they read, so closing on them would show a reset in place of the 413.
fn refuse(mut rest: BodyDataStream, limit: usize) -> ApiError {
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = rest.next().await {} }));
    ApiError::too_large(limit)
}
