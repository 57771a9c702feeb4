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
    /// A step's peer answered 5xx.
    PeerFailed(String),
    /// A step's peer gave no answer.
    PeerLost(String),
    Internal(String),
    DecodeLost(String),
    /// The request is one of a coordinator's legs, which the gateway has sent back.
    Loop,
}

/// llm-d's classes of failure.
#[derive(Clone, Copy)]
pub(super) enum ErrorCode {
    BadRequest,
    Upstream4xx,
    Upstream5xx,
    UpstreamTransport,
    Internal,
}

impl ErrorCode {
    /// `None` if a request has been answered well.
    pub(super) fn of(outcome: Result<&Response, &ErrorReply>) -> Option<Self> {
        use ErrorReply::*;
        Some(match outcome {
            Ok(reply) if reply.status().is_client_error() => Self::Upstream4xx,
            Ok(reply) if reply.status().is_server_error() => Self::Upstream5xx,
            Ok(_) => return None,
            Err(InvalidJson | TooLarge | BadRequest(_)) => Self::BadRequest,
            Err(Rejected(..)) => Self::Upstream4xx,
            Err(PeerFailed(_)) => Self::Upstream5xx,
            Err(PeerLost(_) | DecodeLost(_)) => Self::UpstreamTransport,
            Err(Overloaded(_) | Exhausted(_) | Internal(_) | Loop) => Self::Internal,
        })
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::BadRequest => "bad_request",
            Self::Upstream4xx => "upstream_4xx",
            Self::Upstream5xx => "upstream_5xx",
            Self::UpstreamTransport => "upstream_transport",
            Self::Internal => "internal",
        }
    }
}

impl ErrorReply {
    pub(super) fn of_leg(step: &'static str, failure: LegFailure) -> Self {
        let reply = match &failure {
            LegFailure::Refused(reply) => reply,
            LegFailure::Malformed(_) => return Self::Internal(format!("{step} {failure}")),
            _ => return Self::PeerLost(format!("{step} {failure}")),
        };
        if reply.status().is_client_error() {
            let body: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
            let message = body["error"]["message"].as_str().unwrap_or_default();
            return Self::Rejected(step, reply.status(), message.to_owned());
        }
        let said = String::from_utf8_lossy(&reply.body()[..reply.body().len().min(MAX_CAUSE_BYTES)]);
        Self::PeerFailed(format!("{step} {failure}: {said}"))
    }

    pub(super) fn into_response(self, id: &str) -> Response {
        let plain = |status: StatusCode, text: &str| (status, format!("{text}\n")).into_response();
        let named = |status, text: &str| plain(status, &format!("{text} (request_id: {id})"));
        if let Self::PeerFailed(cause) | Self::PeerLost(cause) | Self::Internal(cause) | Self::DecodeLost(cause) = &self
        {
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
            Self::PeerFailed(_) | Self::PeerLost(_) | Self::Internal(_) => {
                named(StatusCode::BAD_GATEWAY, "internal error")
            }
            Self::DecodeLost(_) => StatusCode::BAD_GATEWAY.into_response(),
            Self::Loop => named(StatusCode::LOOP_DETECTED, "the gateway routed a leg back to the coordinator"),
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
