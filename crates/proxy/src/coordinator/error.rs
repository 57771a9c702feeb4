//! The coordinator's own answers, in llm-d's words. Their bodies never show what a worker said.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode};
use kvloom_api::ApiError;
use kvloom_disagg::{Failure, LegFailure, SendError};
use kvloom_net::headers;
use serde_json::Value;

/// llm-d's wording has no place for the cause of a 4xx, so it goes in this header. It may quote the prompt, so it stays
/// out of the log.
const CAUSE_HEADER: &str = "x-kvloom-cause";
const MAX_CAUSE_BYTES: usize = 512;

/// An error that the coordinator answers with. A variant's text is its cause.
pub(super) enum ErrorReply {
    InvalidJson,
    TooLarge,
    BadRequest(String),
    /// The coordinator itself has no room for the request.
    Overloaded(String),
    /// The coordinator is out of file descriptors or the like.
    Exhausted(String),
    /// A step's peer answered 4xx.
    Rejected(&'static str, StatusCode, String),
    Internal(String),
    DecodeLost(String),
}

impl ErrorReply {
    pub(super) fn of_leg(step: &'static str, failure: LegFailure) -> Self {
        let LegFailure::Refused(reply) = &failure else { return Self::Internal(format!("{step} {failure}")) };
        if reply.status().is_client_error() {
            let body: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
            let message = body["error"]["message"].as_str().unwrap_or_default();
            return Self::Rejected(step, reply.status(), message.to_owned());
        }
        let said = String::from_utf8_lossy(&reply.body()[..reply.body().len().min(MAX_CAUSE_BYTES)]);
        Self::Internal(format!("{step} {failure}: {said}"))
    }

    pub(super) fn into_response(self, id: &str) -> Response {
        let plain = |status: StatusCode, text: &str| (status, format!("{text}\n")).into_response();
        let named = |status, text: &str| plain(status, &format!("{text} (request_id: {id})"));
        if let Self::Internal(cause) | Self::DecodeLost(cause) = &self {
            tracing::warn!(id, cause, "failed a request");
        }
        match self {
            Self::InvalidJson => plain(StatusCode::BAD_REQUEST, "invalid JSON body"),
            Self::TooLarge => plain(StatusCode::PAYLOAD_TOO_LARGE, "request body too large"),
            Self::BadRequest(cause) => with_cause(named(StatusCode::BAD_REQUEST, "bad request"), &cause),
            Self::Overloaded(cause) => {
                with_cause(named(StatusCode::SERVICE_UNAVAILABLE, "service unavailable"), &cause)
            }
            Self::Exhausted(cause) => headers::closing(Self::Overloaded(cause).into_response(id)),
            Self::Rejected(step, status, cause) => {
                with_cause(named(status, &format!("{step} rejected the request: HTTP {}", status.as_u16())), &cause)
            }
            Self::Internal(_) => named(StatusCode::BAD_GATEWAY, "internal error"),
            Self::DecodeLost(_) => StatusCode::BAD_GATEWAY.into_response(),
        }
    }
}

fn with_cause(mut response: Response, cause: &str) -> Response {
    let printable: String =
        cause.chars().take(MAX_CAUSE_BYTES).map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect();
    if let Some(cause) = HeaderValue::try_from(printable).ok().filter(|cause| !cause.is_empty()) {
        response.headers_mut().insert(CAUSE_HEADER, cause);
    }
    response
}

impl From<ApiError> for ErrorReply {
    fn from(error: ApiError) -> Self {
        match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Self::TooLarge,
            StatusCode::SERVICE_UNAVAILABLE => Self::Overloaded(error.to_string()),
            _ => Self::BadRequest(error.to_string()),
        }
    }
}

impl From<Failure> for ErrorReply {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Prefill(failure) => Self::of_leg("prefill", failure),
            Failure::Decode(SendError::Exhausted(_)) => Self::Exhausted(failure.to_string()),
            Failure::Decode(_) | Failure::DecodeMalformed(_) => Self::DecodeLost(failure.to_string()),
        }
    }
}
