//! The errors that the router answers with itself.

use std::collections::BTreeSet;

use axum::Extension;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::RETRY_AFTER;
use kvloom_api::{ApiError, ApiType};
use kvloom_disagg::Failure;
use kvloom_fleet::fleet::Fleet;
use kvloom_fleet::scrape::model_ids;
use kvloom_net::headers;
use kvloom_route::{Demand, Refusal, Role};

const MAX_RETRY_AFTER_SECONDS: u64 = 60;

/// In the extensions of a 429 that is the router's own.
#[derive(Clone, Copy)]
pub(super) struct Shed;

pub(crate) fn error_response(api: Option<ApiType>, error: ApiError) -> Response {
    api.unwrap_or(ApiType::Chat).error_response(error)
}

pub(crate) fn no_worker() -> ApiError {
    ApiError::unavailable("No worker is up.")
}

/// The router itself is out of file descriptors or the like.
pub(super) fn exhausted(api: Option<ApiType>, cause: String) -> Response {
    headers::closing(error_response(api, ApiError::unavailable(Failure::Exhausted(cause).to_string())))
}

/// What stands in for a 404 of a model's name while a worker is down, since that one may be loading the model.
pub(super) fn model_may_be_loading(fleet: &Fleet, api: Option<ApiType>) -> Option<Response> {
    let mut members = fleet.members().into_iter();
    members.find(|(member, status)| member.role == Role::Decode && !status.up && !status.draining)?;
    let message = "No worker that is up serves this model, and one that is not up may be loading it. Try again.";
    Some(([(RETRY_AFTER, 1)], error_response(api, ApiError::unavailable(message))).into_response())
}

pub(crate) fn refuse(fleet: &Fleet, api: Option<ApiType>, demand: &Demand, refusal: Refusal) -> Response {
    match refusal {
        Refusal::NoEndpoint => error_response(api, no_worker()),
        Refusal::UnknownModel => {
            let served: BTreeSet<_> =
                fleet.members().iter().flat_map(|(member, _)| model_ids(&member.models.borrow())).collect();
            let model = demand.model.as_deref().unwrap_or_default();
            let unknown = || error_response(api, ApiError::unknown_model(model, &Vec::from_iter(served)));
            model_may_be_loading(fleet, api).unwrap_or_else(unknown)
        }
        Refusal::QueueFull { retry_after } => {
            fleet.metrics.shed.inc();
            let seconds = (retry_after.ceil() as u64).clamp(1, MAX_RETRY_AFTER_SECONDS);
            let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "The workers are busy and the queue is full.");
            ([(RETRY_AFTER, seconds)], Extension(Shed), error_response(api, error)).into_response()
        }
    }
}
