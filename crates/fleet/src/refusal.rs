//! The errors, in the client's API, for a request that no worker answers.

use std::collections::BTreeSet;

use axum::Extension;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::RETRY_AFTER;
use kvloom_api::{ApiError, ApiType};
use kvloom_disagg::{Failure, SendError};
use kvloom_net::headers;
use kvloom_route::{Rejection, Role, RoutingRequest};

use crate::Fleet;

const MAX_RETRY_AFTER_SECONDS: u64 = 60;

/// A mark in the extensions of a 429 or a 503 that is the router's own, and that no other worker would change.
#[derive(Clone, Copy)]
pub struct Shed;

pub fn error_response(api: Option<ApiType>, error: ApiError) -> Response {
    api.unwrap_or(ApiType::Chat).error_response(error)
}

pub fn no_worker() -> ApiError {
    ApiError::unavailable("No worker is up.")
}

/// The router itself is out of file descriptors or the like.
pub fn exhausted(api: Option<ApiType>, cause: String) -> Response {
    headers::closing(error_response(
        api,
        ApiError::unavailable(Failure::Decode(SendError::Exhausted(cause)).to_string()),
    ))
}

/// What stands in for a 404 of a model's name while a worker is down, since that one may be loading the model.
pub fn model_may_be_loading(fleet: &Fleet, api: Option<ApiType>) -> Option<Response> {
    let mut members = fleet.members().into_iter();
    members.find(|(member, status)| member.role == Some(Role::Decode) && !status.up && !status.draining)?;
    let message = "No worker that is up serves this model, and one that is not up may be loading it. Try again.";
    Some(([(RETRY_AFTER, 1)], error_response(api, ApiError::unavailable(message))).into_response())
}

pub fn unknown_model(fleet: &Fleet, api: Option<ApiType>, model: &str) -> Response {
    let served: BTreeSet<_> = fleet.members().iter().flat_map(|(member, _)| member.model_ids()).collect();
    let unknown = || error_response(api, ApiError::unknown_model(model, &Vec::from_iter(served)));
    model_may_be_loading(fleet, api).unwrap_or_else(unknown)
}

pub fn refuse(fleet: &Fleet, api: Option<ApiType>, request: &RoutingRequest, rejection: Rejection) -> Response {
    let too_busy = |retry_after: f64, message: String| {
        fleet.metrics.shed.inc();
        let seconds = (retry_after.ceil() as u64).clamp(1, MAX_RETRY_AFTER_SECONDS);
        let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, message);
        ([(RETRY_AFTER, seconds)], Extension(Shed), error_response(api, error)).into_response()
    };
    let message = format!("The router refused the request: {rejection}.");
    match rejection {
        Rejection::NoEndpoint => error_response(api, no_worker()),
        Rejection::UnknownModel => unknown_model(fleet, api, request.model.as_deref().unwrap_or_default()),
        Rejection::NotCached => error_response(api, ApiError::new(StatusCode::PRECONDITION_FAILED, message)),
        Rejection::QueueFull { retry_after } => {
            too_busy(retry_after, "The workers are busy and the queue is full.".into())
        }
        Rejection::Filtered
        | Rejection::UnknownProfile
        | Rejection::Shed
        | Rejection::Denied
        | Rejection::Expired
        | Rejection::Evicted => too_busy(0.0, message),
    }
}
