//! The route table, and the routes that report on the worker.

use std::sync::Arc;

use axum::extract::{Path, Request, State as With};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::map_response_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use kvloom_api::kv_routes::DRAINING_HEADER;
use kvloom_api::{
    ApiError, ApiType, Detokenize, Tokenize, Warm, count_tokens, metrics_response, model_entry, model_list,
};
use serde_json::{Value, json};

use crate::plan::check_model;
use crate::ranks::Ranks;
use crate::{State, inference, kv, stored, submit, tokens, warm};

pub(crate) fn router(ranks: Arc<Ranks>) -> Router {
    let mut router = Router::new();
    for api in ApiType::ALL {
        let ranks = ranks.clone();
        let handler = move |request: Request| inference::handle(ranks.clone(), api, request);
        router = router.route(api.path(), post(handler));
        if let Some(path) = api.render_path() {
            let handler = move |With(state): With<Arc<State>>, request: Request| tokens::render(state, api, request);
            router = router.route(path, post(handler));
        }
    }
    router
        .route(Tokenize::PATH, post(tokens::tokenize))
        .route(Detokenize::PATH, post(tokens::detokenize))
        .route(count_tokens::PATH, post(tokens::count))
        .route(Warm::PATH, post(warm::warm).with_state(ranks.clone()))
        .route("/kvloom/leases/{id}", delete(release))
        .merge(kv::routes(ranks.clone()))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/v1/responses/{id}", get(stored::retrieve).delete(stored::delete))
        .route("/health", get(health).with_state(ranks.clone()))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| ApiType::detect(uri.path()).error_response(ApiError::unknown_route(uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiType::detect(uri.path()).error_response(ApiError::method_not_allowed(method.as_str(), uri.path()))
        })
        .layer(map_response_with_state(ranks.clone(), mark_draining))
        .with_state(ranks.states[0].clone())
}

async fn mark_draining(With(ranks): With<Arc<Ranks>>, mut response: Response) -> Response {
    if ranks.drain.is_stopping() {
        response.headers_mut().insert(DRAINING_HEADER, 1.into());
    }
    response
}

async fn release(With(state): With<Arc<State>>, Path(id): Path<String>) -> StatusCode {
    state.options.channel.iter().for_each(|channel| channel.release(&id));
    StatusCode::NO_CONTENT
}

async fn models(With(state): With<Arc<State>>) -> Json<Value> {
    Json(model_list(&state.options.model_names, state.engine.info().max_model_len, state.started))
}

async fn model(With(state): With<Arc<State>>, Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    check_model(&state, Some(&id))?;
    Ok(Json(model_entry(&id, &state.options.model_names, state.engine.info().max_model_len, state.started)))
}

async fn health(With(ranks): With<Arc<Ranks>>) -> Result<(), ApiError> {
    if ranks.states.iter().all(|state| state.engine.is_alive()) { Ok(()) } else { Err(submit::engine_stopped()) }
}

async fn metrics(With(state): With<Arc<State>>) -> impl IntoResponse {
    metrics_response(&state.page.registry())
}
