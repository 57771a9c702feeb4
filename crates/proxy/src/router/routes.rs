//! The router's routes.

use std::collections::HashSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode, Uri};
use kvloom_api::{
    ApiError, ApiType, Detokenize, REQUEST_ID, Tokenize, WORKER_HEADER, Warm, count_tokens, metrics_response,
};
use kvloom_disagg::SendError;
use kvloom_fleet::discovery::Restorer;
use kvloom_fleet::pages;
use kvloom_fleet::refusal::{error_response, exhausted, no_worker, unknown_model};
use kvloom_net::keys::{KeyHolder, require_keys};
use prometheus_client::registry::Registry;
use serde_json::json;

use super::labels::label;
use super::request::{ClientRequest, assign_id};
use super::{admin, failover};
use crate::Gateway;

/// Routes that any worker of the model can answer, and whose prompts are not read. Only listed routes are forwarded,
/// since workers have others that reset caches, load weights or release leases.
const UTILITY_PATHS: &[&str] = &[
    Warm::PATH,
    Tokenize::PATH,
    Detokenize::PATH,
    count_tokens::PATH,
    "/v1/embeddings",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/score",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/rerank",
    "/pooling",
    "/classify",
    // vLLM's.
    "/v2/embed",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/derender",
    "/v1/completions/derender",
    "/cohere/v2/chat",
    "/generative_scoring",
    // SGLang's.
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/classify",
    "/encode",
    // llama.cpp's.
    "/completion",
    "/infill",
    "/embedding",
    "/embeddings",
    "/apply-template",
    "/v1/chat/completions/input_tokens",
    "/v1/responses/input_tokens",
];

impl Gateway {
    /// The metrics page has the `kvloom_router_*` series and whatever is in `registry`.
    pub fn into_app(self, mut registry: Registry) -> axum::Router {
        pages::register_metrics(&self.fleet, &mut registry);
        self.config.api_keys.register_metrics(&mut registry);
        let registry = Arc::new(registry);
        let app = forwarded_routes()
            .route("/health", get(health))
            .route(pages::LIVE_PATH, get(live_figures))
            .route(pages::EXPLAIN_PATH, post(explain))
            .route("/metrics", get(async move || metrics_response(&registry)))
            .fallback(async |uri: Uri| ApiType::detect(uri.path()).error_response(ApiError::unknown_route(uri.path())))
            .method_not_allowed_fallback(async |method: Method, uri: Uri| {
                ApiType::detect(uri.path()).error_response(ApiError::method_not_allowed(method.as_str(), uri.path()))
            });
        require_keys(app, &self.config.api_keys).merge(admin::routes(&self)).route("/", get(live_page)).with_state(self)
    }
}

fn forwarded_routes() -> axum::Router<Gateway> {
    let inference = ApiType::ALL.map(ApiType::path).into_iter().chain([ApiType::SGLANG_GENERATE_PATH]);
    let utilities = ApiType::ALL.into_iter().filter_map(ApiType::render_path).chain(UTILITY_PATHS.iter().copied());
    let mut app = axum::Router::new();
    for path in inference.chain(utilities) {
        let (api, envelope) = (ApiType::from_path(path), ApiType::detect(path));
        app = app.route(path, post(move |State(gateway), request| proxy(gateway, api, envelope, request)));
    }
    app.route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/version", get(look_up))
        .route("/tokenizer_info", get(look_up))
        .route("/model_info", get(look_up))
        .route("/get_model_info", get(look_up))
        .route("/v1/responses/{id}", get(look_up).delete(look_up))
        .route("/v1/responses/{id}/cancel", post(look_up))
}

async fn health(State(gateway): State<Gateway>) -> Result<(), ApiError> {
    gateway.fleet.serving().next().filter(|_| gateway.fleet.has_caught_up()).map(drop).ok_or_else(no_worker)
}

async fn live_page(State(Gateway { config, .. }): State<Gateway>, headers: HeaderMap) -> Response {
    pages::live_page(config.api_keys.admit(&headers))
}

async fn live_figures(State(gateway): State<Gateway>, holder: Option<Extension<KeyHolder>>) -> Response {
    pages::live_figures(&gateway.fleet, holder.map(|holder| holder.0), &gateway.config.pooling_models())
}

async fn explain(State(gateway): State<Gateway>, request: Request) -> Result<Response, ApiError> {
    pages::explain(&gateway.fleet, &gateway.intake, request).await
}

/// Errors are written as `envelope` writes them. The server drops this future when the client hangs up, which cancels the request to the worker.
async fn proxy(gateway: Gateway, api: Option<ApiType>, envelope: ApiType, mut request: Request) -> Response {
    let id = assign_id(request.headers_mut(), api);
    let trace = request.headers().get("traceparent").cloned();
    let holder = request.extensions().get().copied();
    let mut response = match ClientRequest::read(&gateway, api, request).await {
        Ok((mut client, restorer)) => {
            let response = gateway.forward(&mut client, Vec::new()).await;
            restore_model(failover::protect(&gateway, client, response), restorer)
        }
        Err(error) => error_response(api, error),
    };
    let worker = response.headers().get(WORKER_HEADER);
    tracing::debug!(?id, ?trace, ?worker, status = response.status().as_u16(), "answered");
    gateway.fleet.metrics.answered(response.status());
    // A 502 tells of a worker's failure, which the page shows already.
    if api.is_some() && worker.is_none() && response.status() != StatusCode::BAD_GATEWAY {
        pages::show_refusal(&gateway.fleet, holder, response.status());
    }
    response.headers_mut().insert(REQUEST_ID, id);
    envelope.in_own_envelope(response)
}

fn restore_model(mut response: Response, restorer: Option<Restorer>) -> Response {
    let Some(mut restorer) = restorer else { return response };
    response.headers_mut().remove(CONTENT_LENGTH);
    response.map(|reply| {
        let chunks =
            reply.into_data_stream().map(|chunk| (chunk, false)).chain(stream::iter([(Ok(Bytes::new()), true)]));
        Body::from_stream(chunks.map(move |(chunk, is_last)| chunk.map(|chunk| restorer.push(&chunk, is_last))))
    })
}

/// Every worker's models, each once. Workers that would not tell the router may yet tell a client with a key.
async fn models(State(gateway): State<Gateway>, request: Request) -> Response {
    let mut models: Vec<_> = gateway.fleet.serving().flat_map(|member| member.models.borrow().to_vec()).collect();
    if models.is_empty() {
        return look_up(State(gateway), request).await.into_response();
    }
    let mut listed = HashSet::new();
    models.retain(|model| listed.insert(model["id"].to_string()));
    Json(json!({"object": "list", "data": models})).into_response()
}

/// One entry of [`models`]. vLLM has no such route, so the router answers it.
async fn model(State(gateway): State<Gateway>, Path(id): Path<String>, request: Request) -> Response {
    let models: Vec<_> = gateway.fleet.serving().flat_map(|member| member.models.borrow().to_vec()).collect();
    match models.iter().find(|model| model["id"] == id) {
        Some(model) => Json(model).into_response(),
        None if models.is_empty() => look_up(State(gateway), request).await.into_response(),
        None => unknown_model(&gateway.fleet, None, &id),
    }
}

/// Asks the workers in order until one knows the thing. That is no load, and does not use up a worker's turn.
async fn look_up(State(gateway): State<Gateway>, request: Request) -> Result<Response, ApiError> {
    let (client, _) = ClientRequest::read(&gateway, None, request).await?;
    let mut answer = Err(no_worker());
    for member in gateway.fleet.serving() {
        match member.upstream.send(client.request.clone()).await {
            Ok(response) if response.status() != StatusCode::NOT_FOUND => return Ok(label(response, &member)),
            Ok(response) => answer = Ok(label(response, &member)),
            Err(SendError::Exhausted(cause)) => return Ok(exhausted(None, cause)),
            Err(SendError::Unreachable(_) | SendError::Failed(_)) => {}
        }
    }
    answer
}
