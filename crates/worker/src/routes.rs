//! The route table, and the routes that report on the worker.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, Request, State as With};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::map_response_with_state;
use axum::response::Response;
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Json, Router};
use kvloom_api::kv_routes::DRAINING_HEADER;
use kvloom_api::{
    ApiError, ApiType, Detokenize, Task, Tokenize, Warm, count_tokens, metrics_response, model_entry, model_list,
};
use serde_json::{Value, json};

use crate::plan::check_name;
use crate::ranks::Ranks;
use crate::{Metrics, State, inference, kv, stored, submit, tokens, warm};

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
    let first = ranks.states[0].clone();
    for (path, _) in Task::POOLING_ROUTES {
        router = router.route(path, refuse(Task::Generate, first.options.model_name()));
    }
    let router = router
        .route(Tokenize::PATH, post(tokens::tokenize))
        .route(Detokenize::PATH, post(tokens::detokenize))
        .route(count_tokens::PATH, post(tokens::count))
        .route(Warm::PATH, post(warm::warm).with_state(ranks.clone()))
        .route("/kvloom/leases/{id}", delete(release))
        .merge(kv::routes(ranks.clone()))
        .route("/v1/responses/{id}", get(stored::retrieve).delete(stored::delete))
        .route("/health", get(health).with_state(ranks.clone()));
    let card = Card {
        names: first.options.model_names.clone(),
        context: first.engine.info().max_model_len,
        started: first.started,
    };
    common(router, card, first.page.clone()).layer(map_response_with_state(ranks, mark_draining)).with_state(first)
}

/// What `/v1/models` says of a worker's model.
pub(crate) struct Card {
    pub(crate) names: Vec<String>,
    pub(crate) context: usize,
    pub(crate) started: u64,
}

/// Adds the routes that a worker has whatever its model does.
pub(crate) fn common<S: Clone + Send + Sync + 'static>(router: Router<S>, card: Card, page: Metrics) -> Router<S> {
    let card = Arc::new(card);
    router
        .route("/v1/models", get(models).with_state(card.clone()))
        .route("/v1/models/{*id}", get(model).with_state(card))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/metrics", get(async move || metrics_response(&page.registry())))
        .fallback(async |uri: Uri| ApiType::detect(uri.path()).error_response(ApiError::unknown_route(uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiType::detect(uri.path()).error_response(ApiError::method_not_allowed(method.as_str(), uri.path()))
        })
}

/// A route that `model`, which does `task`, cannot serve.
pub(crate) fn refuse<S: Clone + Send + Sync + 'static>(task: Task, model: &str) -> MethodRouter<S> {
    let model = model.to_owned();
    // A client that is still sending its body when the connection closes would not see the reply.
    post(async move |uri: Uri, _body: Result<Bytes, BytesRejection>| {
        ApiType::detect(uri.path()).error_response(task.refusal(&model, uri.path()))
    })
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

async fn models(With(card): With<Arc<Card>>) -> Json<Value> {
    Json(model_list(&card.names, card.context, card.started))
}

async fn model(With(card): With<Arc<Card>>, Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    check_name(&card.names, Some(&id))?;
    Ok(Json(model_entry(&id, &card.names, card.context, card.started)))
}

async fn health(With(ranks): With<Arc<Ranks>>) -> Result<(), ApiError> {
    if ranks.states.iter().all(|state| state.engine.is_alive()) { Ok(()) } else { Err(submit::engine_stopped()) }
}
