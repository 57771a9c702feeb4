//! The routes that list, add and drain workers, and reset their caches.

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::StatusCode;
use kvloom_api::{ApiError, BodyBudget, kv_routes, read_body};
use kvloom_fleet::WorkerSpec;
use kvloom_net::keys::unauthorized;
use kvloom_net::{BaseUrl, Upstream};
use kvloom_route::Role;
use serde::Deserialize;
use serde_json::{Value, json};

use super::reset::reset;
use crate::Gateway;

const MAX_BODY_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    url: String,
    #[serde(default)]
    prefill: bool,
    #[serde(default)]
    encode: bool,
}

pub(crate) fn routes(gateway: &Gateway) -> axum::Router<Gateway> {
    let routes =
        axum::Router::new().route("/kvloom/workers", get(list).post(add)).route("/kvloom/workers/drain", post(drain));
    routes.route(kv_routes::RESET, post(reset)).route_layer(from_fn_with_state(gateway.clone(), require_admin_key))
}

async fn require_admin_key(State(gateway): State<Gateway>, request: Request, next: Next) -> Response {
    match &gateway.config.admin_key {
        Some(key) if key.is_in(request.headers()) => next.run(request).await,
        None if !gateway.config.api_keys.are_required() => {
            ApiError::new(StatusCode::FORBIDDEN, "This route is off; --admin-key turns it on.").into_response()
        }
        _ => unauthorized(&request, "This route needs the key that was given as --admin-key."),
    }
}

async fn list(State(gateway): State<Gateway>) -> Json<Value> {
    let workers = gateway.fleet.members().into_iter().map(|(member, status)| {
        json!({
            "url": member.upstream.worker(),
            "rank": member.upstream.rank(),
            "prefill": member.role == Some(Role::Prefill),
            "encode": member.role == Some(Role::Encode),
            "up": status.up,
            "draining": status.draining,
            "breaker_open": status.breaker_open,
            "requests_in_flight": status.load.requests,
            "models": member.model_ids(),
        })
    });
    Json(json!({"workers": workers.collect::<Vec<_>>()}))
}

/// Adding a worker that is draining calls the drain off.
async fn add(State(gateway): State<Gateway>, request: Request) -> Result<Json<Value>, ApiError> {
    let Named { url, prefill, encode } = read(request).await?;
    let url: BaseUrl = url.parse().map_err(|error| ApiError::bad_value("url", format!("In `url`: {error}.")))?;
    let role = match (prefill, encode) {
        (false, false) => Role::Decode,
        (true, false) => Role::Prefill,
        (false, true) => Role::Encode,
        (true, true) => return Err(ApiError::bad_value("encode", "A worker has one role: `prefill` or `encode`.")),
    };
    let upstream = Upstream::network(&[url]).map_err(|error| ApiError::internal(error.to_string()))?.remove(0);
    let name = upstream.worker().to_owned();
    match gateway.fleet.add(WorkerSpec { upstream, role, cache: None }) {
        // In a task of its own, so that a caller who hangs up leaves no worker unwatched.
        Ok(first_check) => {
            gateway.fleet.share_add(&name, role);
            _ = tokio::spawn(first_check).await;
        }
        Err(known) if known.role == Some(role) => {
            gateway.fleet.set_draining(&name, false);
            gateway.fleet.share_add(&name, role);
        }
        Err(known) => {
            return Err(ApiError::new(StatusCode::CONFLICT, format!("{} has another role.", known.name())));
        }
    }
    Ok(list(State(gateway)).await)
}

/// The worker gets no more requests, and leaves the list when it has finished those that it has.
async fn drain(State(gateway): State<Gateway>, request: Request) -> Result<Json<Value>, ApiError> {
    let Named { url, .. } = read(request).await?;
    let name = url.parse::<BaseUrl>().map_or(url, |url| url.to_string());
    if !gateway.fleet.set_draining(&name, true) {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "There is no such worker."));
    }
    gateway.fleet.share_drain(&name);
    Ok(list(State(gateway)).await)
}

async fn read(request: Request) -> Result<Named, ApiError> {
    let (mut head, body) = request.into_parts();
    // With a budget of its own, an operator can add workers while clients have used up theirs.
    let body = read_body(&mut head, body, MAX_BODY_BYTES, &BodyBudget::default()).await?;
    serde_json::from_slice(&body).map_err(|error| ApiError::schema("body", format!("Cannot read the body: {error}.")))
}
