//! The coordinator's own answers, in llm-d's words. They never show what a worker said.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode};
use kvloom_api::ApiError;
use kvloom_disagg::{Failure, LegFailure};

/// llm-d's wording has no place for the cause of a 400, so it goes in this header.
const CAUSE_HEADER: &str = "x-kvloom-cause";
const MAX_LOGGED_BYTES: usize = 512;

/// Each text is the cause.
pub(super) enum Fault {
    InvalidJson,
    TooLarge,
    BadRequest(String),
    /// A step's peer answered 4xx.
    Rejected(&'static str, StatusCode, String),
    Internal(String),
    DecodeLost(String),
}

impl Fault {
    pub(super) fn of_leg(step: &'static str, failure: LegFailure) -> Self {
        let LegFailure::Refused(reply) = &failure else { return Self::Internal(format!("{step} {failure}")) };
        let said = String::from_utf8_lossy(&reply.body()[..reply.body().len().min(MAX_LOGGED_BYTES)]);
        let cause = format!("{step} {failure}: {said}");
        if reply.status().is_client_error() {
            Self::Rejected(step, reply.status(), cause)
        } else {
            Self::Internal(cause)
        }
    }

    pub(super) fn into_response(self, id: &str) -> Response {
        let plain = |status: StatusCode, text: &str| (status, format!("{text}\n")).into_response();
        let named = |status, text: &str| plain(status, &format!("{text} (request_id: {id})"));
        match &self {
            Self::InvalidJson | Self::TooLarge => {}
            Self::BadRequest(cause) | Self::Rejected(_, _, cause) => tracing::info!(id, cause, "refused a request"),
            Self::Internal(cause) | Self::DecodeLost(cause) => tracing::warn!(id, cause, "failed a request"),
        }
        match self {
            Self::InvalidJson => plain(StatusCode::BAD_REQUEST, "invalid JSON body"),
            Self::TooLarge => plain(StatusCode::PAYLOAD_TOO_LARGE, "request body too large"),
            Self::BadRequest(cause) => {
                let mut response = named(StatusCode::BAD_REQUEST, "bad request");
                if let Ok(cause) = HeaderValue::try_from(cause.replace(|c: char| !c.is_ascii_graphic(), " ")) {
                    response.headers_mut().insert(CAUSE_HEADER, cause);
                }
                response
            }
            Self::Rejected(step, status, _) => {
                named(status, &format!("{step} rejected the request: HTTP {}", status.as_u16()))
            }
            Self::Internal(_) => named(StatusCode::BAD_GATEWAY, "internal error"),
            Self::DecodeLost(_) => StatusCode::BAD_GATEWAY.into_response(),
        }
    }
}

impl From<ApiError> for Fault {
    fn from(error: ApiError) -> Self {
        if error.status() == StatusCode::PAYLOAD_TOO_LARGE {
            Self::TooLarge
        } else {
            Self::BadRequest(error.to_string())
        }
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Prefill(failure) => Self::of_leg("prefill", failure),
            Failure::DecodeUnreachable(_) | Failure::DecodeBroken(_) | Failure::DecodeMalformed(_) => {
                Self::DecodeLost(failure.to_string())
            }
        }
    }
}
