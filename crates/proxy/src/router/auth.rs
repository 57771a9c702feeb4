//! Who may change the fleet, and under which key a worker is asked.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use kvloom_api::ApiError;
use kvloom_net::keys::{ApiKey, X_API_KEY, unauthorized};

use crate::{Gateway, GatewayConfig};

pub(crate) async fn require_admin_key(State(gateway): State<Gateway>, request: Request, next: Next) -> Response {
    match &gateway.config.admin_key {
        Some(key) if key.is_in(request.headers()) => next.run(request).await,
        None if gateway.config.api_keys.is_empty() => {
            ApiError::new(StatusCode::FORBIDDEN, "This route is off; --admin-key turns it on.").into_response()
        }
        _ => unauthorized(&request, "This route needs the key that was given as --admin-key."),
    }
}

/// A client's key goes on to a worker only if the router has no keys of its own.
pub(crate) fn authorize_for_worker(config: &GatewayConfig, headers: &mut HeaderMap) {
    if !config.api_keys.is_empty() || config.worker_key.is_some() {
        headers.remove(AUTHORIZATION);
        headers.remove(X_API_KEY);
    }
    if let Some(ApiKey(value)) = &config.worker_key {
        headers.insert(AUTHORIZATION, value.clone());
    }
}
