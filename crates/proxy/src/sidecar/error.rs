//! The sidecar's own errors, in the envelope of llm-d's.

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use kvloom_api::{ApiError, NotAnObject};
use kvloom_disagg::{Failure, LegFailure, SendError};
use kvloom_net::headers::{self, RoutingHeader};
use serde_json::json;

pub(super) enum ErrorReply {
    /// An error in llm-d's usual JSON envelope.
    Own(StatusCode, String),
    /// An error reply of a prefill worker or an encoder, which goes to the client as it is.
    Relayed(Box<http::Response<Bytes>>),
    /// The prefill worker ran out of time. llm-d writes this as `{"error": MESSAGE}`.
    TimedOut(String),
    /// The prefill worker is not in the pool. llm-d writes this as plain text.
    OutsidePool,
    /// The sidecar is out of file descriptors or the like.
    Exhausted(String),
}

impl ErrorReply {
    pub(super) fn malformed_header(name: RoutingHeader) -> Self {
        Self::Own(StatusCode::BAD_GATEWAY, format!("The header {name} must list HOST:PORT."))
    }

    /// An encoder's 400 says what is wrong with the client's image, so the client gets to see it.
    pub(super) fn encoder(failure: LegFailure) -> Self {
        match failure {
            LegFailure::Refused(reply) if reply.status() == StatusCode::BAD_REQUEST => Self::Relayed(reply),
            failure => {
                tracing::warn!("An encoder {failure}.");
                Self::Own(StatusCode::BAD_GATEWAY, format!("An encoder {failure}."))
            }
        }
    }

    pub(super) fn no_handover() -> Self {
        Self::Own(StatusCode::FORBIDDEN, "This route is for the endpoint picker, and needs --allow-handover.".into())
    }

    pub(super) fn unknown_rank(header: RoutingHeader) -> Self {
        Self::Own(StatusCode::BAD_REQUEST, format!("The header {header} names no rank of this pod."))
    }

    pub(super) fn into_response(self) -> Response {
        match self {
            Self::Own(status, message) => {
                let kind = match status {
                    StatusCode::BAD_REQUEST => "BadRequestError".to_owned(),
                    _ => status.canonical_reason().unwrap_or_default().replace(' ', ""),
                };
                let code = status.as_u16();
                let envelope = json!({"object": "error", "message": message, "type": kind, "param": "", "code": code});
                (status, Json(envelope)).into_response()
            }
            Self::OutsidePool => {
                (StatusCode::FORBIDDEN, "Forbidden: the prefill target is not in the pool\n").into_response()
            }
            Self::Exhausted(message) => {
                headers::closing(Self::Own(StatusCode::SERVICE_UNAVAILABLE, message).into_response())
            }
            Self::Relayed(reply) => headers::for_client(reply.map(Body::from)),
            Self::TimedOut(message) => (StatusCode::GATEWAY_TIMEOUT, Json(json!({"error": message}))).into_response(),
        }
    }
}

impl From<Failure> for ErrorReply {
    fn from(failure: Failure) -> Self {
        let message = failure.to_string();
        if !matches!(&failure, Failure::Prefill(LegFailure::Refused(reply)) if reply.status().is_client_error()) {
            tracing::warn!("{message}");
        }
        let status = match failure {
            Failure::Prefill(LegFailure::Refused(reply)) => return Self::Relayed(reply),
            Failure::Decode(SendError::Exhausted(_)) => return Self::Exhausted(message),
            Failure::Prefill(LegFailure::TimedOut) => return Self::TimedOut(message),
            Failure::Prefill(LegFailure::Malformed(_)) => StatusCode::BAD_REQUEST,
            Failure::Prefill(LegFailure::Unreachable(_) | LegFailure::Broken(_) | LegFailure::Bootstrap(_))
            | Failure::Decode(SendError::Failed(_)) => StatusCode::BAD_GATEWAY,
            Failure::Decode(SendError::Unreachable(_)) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::DecodeMalformed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::Own(status, message)
    }
}

impl From<NotAnObject> for ErrorReply {
    fn from(error: NotAnObject) -> Self {
        Self::Own(StatusCode::BAD_REQUEST, format!("The body is {error}."))
    }
}

impl From<ApiError> for ErrorReply {
    fn from(error: ApiError) -> Self {
        Self::Own(error.status(), error.to_string())
    }
}
