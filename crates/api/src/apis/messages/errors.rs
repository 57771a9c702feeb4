//! Anthropic's error envelope, whose clients decide by the `type` whether to try again.

use serde_json::{Value, json};

use crate::ApiError;

/// It also has the `param` and `code` of the other APIs' errors.
pub(crate) fn envelope(error: &ApiError) -> Value {
    let code = error.status().as_u16();
    let kind = match code {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        408 | 504 => "timeout_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.to_string(), "param": error.param(), "code": code}})
}
