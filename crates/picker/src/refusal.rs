//! The errors that a picker has the proxy answer with, in llm-d's words.

use http::StatusCode;
use kvloom_api::ApiError;
use kvloom_route::Rejection;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub message: String,
    /// The value of `x-llm-d-request-dropped-reason`.
    pub reason: Option<&'static str>,
}

impl Refusal {
    pub(crate) fn bad_request(message: impl ToString) -> Self {
        Self { status: StatusCode::BAD_REQUEST, message: message.to_string(), reason: None }
    }

    /// Why a body was not taken. `limit` is the most bytes of one.
    pub(crate) fn of_body(error: ApiError, limit: usize) -> Self {
        let message = match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => format!("the body is larger than {limit} bytes"),
            _ => error.to_string(),
        };
        Self { status: error.status(), message, reason: None }
    }

    pub(crate) fn body_timed_out() -> Self {
        Self { status: StatusCode::REQUEST_TIMEOUT, ..Self::bad_request("the body did not arrive in time") }
    }

    pub(crate) fn not_for_clients() -> Self {
        Self { status: StatusCode::FORBIDDEN, ..Self::bad_request("this route is not for clients") }
    }

    pub(crate) fn shutting_down() -> Self {
        let message = "the picker is shutting down".to_owned();
        Self { status: StatusCode::SERVICE_UNAVAILABLE, message, reason: Some("rejected-shutting-down") }
    }

    pub(crate) fn code(&self) -> &'static str {
        match self.status {
            StatusCode::PRECONDITION_FAILED => "PreconditionFailed",
            StatusCode::TOO_MANY_REQUESTS => "ResourceExhausted",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailable",
            _ => "BadRequest",
        }
    }

    /// llm-d's word for how the request left the queue. One that is found not to be cached had been dispatched.
    pub(crate) fn queue_outcome(&self) -> &'static str {
        match self.reason {
            Some("rejected-saturated") => "RejectedCapacity",
            Some("rejected-no-endpoints") => "RejectedNoEndpoints",
            Some("rejected-ttl-expired") => "EvictedTTL",
            Some(_) => "EvictedOther",
            None if self.status == StatusCode::PRECONDITION_FAILED => "Dispatched",
            None => "RejectedOther",
        }
    }

    pub(crate) fn body(&self) -> String {
        match self.reason {
            Some("evicted") => self.message.clone(),
            _ => format!("inference error: {} - {}", self.code(), self.message),
        }
    }
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        let (status, reason) = match rejection {
            Rejection::NoEndpoint | Rejection::UnknownModel => {
                (StatusCode::SERVICE_UNAVAILABLE, Some("rejected-no-endpoints"))
            }
            Rejection::NotCached => (StatusCode::PRECONDITION_FAILED, None),
            Rejection::Filtered | Rejection::QueueFull { .. } => {
                (StatusCode::TOO_MANY_REQUESTS, Some("rejected-saturated"))
            }
            Rejection::Expired => (StatusCode::TOO_MANY_REQUESTS, Some("rejected-ttl-expired")),
            Rejection::Evicted => (StatusCode::TOO_MANY_REQUESTS, Some("evicted")),
            Rejection::Shed | Rejection::Denied | Rejection::UnknownProfile => (StatusCode::TOO_MANY_REQUESTS, None),
        };
        Self { status, message: rejection.to_string(), reason }
    }
}
