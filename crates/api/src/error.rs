//! vLLM's error envelope.

use std::borrow::Cow;
use std::fmt::Display;

use axum_core::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::json;

/// A failure as a client sees it: `{"error": {"message", "type", "param", "code"}}` under an HTTP status.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    kind: &'static str,
    message: String,
    param: Option<String>,
}

impl ApiError {
    /// An error whose `type` is the status's reason phrase, as vLLM's are at the HTTP level.
    pub fn new(status: StatusCode, message: impl Into<String>) -> ApiError {
        ApiError { status, kind: status.canonical_reason().unwrap_or("Error"), message: message.into(), param: None }
    }

    /// A body that is not JSON or has the wrong shape. `place` is a path such as `body.messages.0.role`.
    pub fn schema(place: impl Into<String>, message: impl Into<String>) -> ApiError {
        ApiError { param: Some(place.into()), ..ApiError::new(StatusCode::BAD_REQUEST, message) }
    }

    /// A well-formed request with a value that cannot be served.
    pub fn bad_value(param: &str, message: impl Into<String>) -> ApiError {
        ApiError { kind: "BadRequestError", ..ApiError::schema(param, message) }
    }

    pub fn unknown_token(param: &str, id: impl Display) -> ApiError {
        ApiError::bad_value(param, format!("Token id {id} in `{param}` is out of vocabulary."))
    }

    pub fn unknown_model(model: &str, served: &[String]) -> ApiError {
        let message = format!("The model `{}` does not exist. Served here: {}.", excerpt(model), served.join(", "));
        ApiError { status: StatusCode::NOT_FOUND, kind: "NotFoundError", message, param: Some("model".into()) }
    }

    /// `id` is that of a response, or of one of its items.
    pub fn unknown_response(param: &str, id: &str) -> ApiError {
        let message = format!(
            "`{}` in `{param}` is not stored here. It may have been deleted or evicted, or been made with another key \
             or `cache_salt`.",
            excerpt(id)
        );
        ApiError { status: StatusCode::NOT_FOUND, kind: "NotFoundError", message, param: Some(param.into()) }
    }

    pub fn unknown_route(path: &str) -> ApiError {
        ApiError::new(StatusCode::NOT_FOUND, format!("There is no route {}.", excerpt(path)))
    }

    pub fn method_not_allowed(method: &str, path: &str) -> ApiError {
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {}.", excerpt(path), excerpt(method)))
    }

    pub fn too_large(limit_bytes: usize) -> ApiError {
        let message = format!("The request body is larger than the limit of {limit_bytes} bytes.");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn unavailable(message: impl Into<String>) -> ApiError {
        ApiError { kind: "ServiceUnavailableError", ..ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message) }
    }

    pub fn bad_gateway(message: impl Into<String>) -> ApiError {
        ApiError::new(StatusCode::BAD_GATEWAY, message)
    }

    pub fn internal(message: impl Into<String>) -> ApiError {
        ApiError { kind: "InternalServerError", ..ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message) }
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The envelope, on one line, so that it also serves as the data of a stream event.
    pub fn json(&self) -> String {
        let code = self.status.as_u16();
        json!({"error": {"message": self.message, "type": self.kind, "param": self.param, "code": code}}).to_string()
    }

    pub fn body(&self) -> Bytes {
        self.json().into()
    }

    pub(crate) fn param(&self) -> Option<&str> {
        self.param.as_deref()
    }
}

/// The response keeps the error as an extension, for [`crate::ApiType::in_own_envelope`].
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, [(CONTENT_TYPE, "application/json")], self.json()).into_response();
        response.extensions_mut().insert(self);
        response
    }
}

/// The start of a client's text, short enough to quote in a message.
pub(crate) fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]).into(),
        None => text.into(),
    }
}
