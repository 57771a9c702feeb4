//! The errors that the router answers with itself.

use std::collections::BTreeSet;

use axum::Extension;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::RETRY_AFTER;
use kvloom_api::{ApiError, ApiType};
use kvloom_route::{Demand, Refusal};

use super::fleet::Fleet;
use super::scrape::model_ids;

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

pub(crate) fn refuse(fleet: &Fleet, api: Option<ApiType>, demand: &Demand, refusal: Refusal) -> Response {
    match refusal {
        Refusal::NoEndpoint => error_response(api, no_worker()),
        Refusal::UnknownModel => {
            let served: BTreeSet<_> =
                fleet.members().iter().flat_map(|(member, _)| model_ids(&member.models.borrow())).collect();
            let model = demand.model.as_deref().unwrap_or_default();
            error_response(api, ApiError::unknown_model(model, &Vec::from_iter(served)))
        }
        Refusal::QueueFull { retry_after } => {
            fleet.metrics.shed.inc();
            let seconds = (retry_after.ceil() as u64).clamp(1, MAX_RETRY_AFTER_SECONDS);
            let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "The workers are busy and the queue is full.");
            ([(RETRY_AFTER, seconds)], Extension(Shed), error_response(api, error)).into_response()
        }
    }
}
