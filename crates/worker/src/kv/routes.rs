//! The routes under `/kvloom/kv/` and the cache's reset, which are for routers and operators.

use std::sync::Arc;

use axum::extract::{Request, State as With};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use kvloom_api::ApiError;
use kvloom_api::kv_routes::{DESTINATION_HEADER, DONE, OFFERS, PULLS, RESET, TICKETS, Ticket};

use super::tickets::Permit;
use super::{KvChannel, handover};
use crate::ranks::Ranks;

pub(crate) fn routes<S: Clone + Send + Sync + 'static>(ranks: Arc<Ranks>) -> Router<S> {
    Router::new()
        .route(TICKETS, post(ticket))
        .route(OFFERS, post(handover::offers))
        .route(PULLS, post(handover::pull))
        .route(DONE, post(handover::done))
        .route(RESET, post(crate::reset::reset))
        .route_layer(from_fn(refuse_clients))
        .with_state(ranks)
}

/// Another project's endpoint picker does not know these routes, and may send a client's request to them.
async fn refuse_clients(request: Request, next: Next) -> Result<Response, ApiError> {
    if request.headers().contains_key(DESTINATION_HEADER) {
        return Err(ApiError::new(StatusCode::FORBIDDEN, "This route cannot be called through a gateway."));
    }
    Ok(next.run(request).await)
}

async fn ticket(With(ranks): With<Arc<Ranks>>, headers: HeaderMap) -> Result<Json<Ticket>, ApiError> {
    let permit = Permit { ranks: ranks.named_in(&headers)?.iter().map(Arc::downgrade).collect(), offer: None };
    Ok(Json(channel(&ranks)?.ticket(permit)))
}

pub(super) fn channel(ranks: &Ranks) -> Result<&KvChannel, ApiError> {
    ranks.states[0].options.channel.as_ref().ok_or_else(|| ApiError::unavailable("This engine has no KV port."))
}
