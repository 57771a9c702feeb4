//! The answer to `GET /metrics`.

use axum_core::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text;
use prometheus_client::registry::Registry;

pub fn metrics_response(registry: &Registry) -> Response {
    let mut page = String::new();
    text::encode(&mut page, registry).expect("writing to a string cannot fail");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], page).into_response()
}
