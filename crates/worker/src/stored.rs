//! Whose stored responses a request may see, and the routes that read and delete them.

use std::sync::Arc;

use axum::extract::{Path, State as With};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderName, Uri};
use axum::response::Response;
use kvloom_api::{ApiError, TENANT_HEADER, TenantResponses};
use sha2::{Digest, Sha256};

use crate::State;
use crate::exchange::json_response;

/// Requests are of one tenant if they agree in all of these, so naming a tenant gives nothing without its key.
const TENANT_HEADERS: [HeaderName; 3] = [AUTHORIZATION, HeaderName::from_static("x-api-key"), TENANT_HEADER];

pub(crate) fn of_tenant(state: &State, headers: &HeaderMap) -> TenantResponses {
    let mut tenant = Sha256::new();
    for name in TENANT_HEADERS {
        tenant.update(headers.get(name).map_or(&[][..], |value| value.as_bytes()));
        // No header's value has a line break.
        tenant.update("\n");
    }
    state.options.responses.of_tenant(tenant.finalize().into())
}

pub(crate) async fn retrieve(
    With(state): With<Arc<State>>,
    Path(id): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    if parameter(&uri, "stream").is_some_and(|stream| stream == "true") {
        return Err(ApiError::bad_value("stream", "A stored response cannot be streamed again."));
    }
    of_tenant(&state, &headers).salted(parameter(&uri, "cache_salt")).retrieve(&id).map(json_response)
}

pub(crate) async fn delete(
    With(state): With<Arc<State>>,
    Path(id): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    of_tenant(&state, &headers).salted(parameter(&uri, "cache_salt")).delete(&id).map(json_response)
}

pub(crate) fn parameter(uri: &Uri, wanted: &str) -> Option<String> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(name, _)| name == wanted).map(|(_, value)| value.into())
}
