//! The answer to `GET /metrics`.

use axum_core::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text;
use prometheus_client::registry::Registry;

pub fn metrics_response(registry: &Registry) -> Response {
    metrics_response_of(&[registry])
}

/// One page of several registries.
pub fn metrics_response_of(registries: &[&Registry]) -> Response {
    let mut page = String::new();
    let written = registries.iter().try_for_each(|registry| text::encode_registry(&mut page, registry));
    written.and_then(|()| text::encode_eof(&mut page)).expect("writing to a string cannot fail");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page).into_response()
}
