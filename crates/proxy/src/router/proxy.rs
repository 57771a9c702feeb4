//! The router's routes.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::future::join_all;
use http::{Method, StatusCode, Uri};
use kvloom_api::{
    ApiError, ApiType, Detokenize, REQUEST_ID, Tokenize, WORKER_HEADER, Warm, count_tokens, metrics_response,
};
use kvloom_disagg::{Connector, Protocol, SendError};
use kvloom_fleet::events::Tokenizer;
use kvloom_fleet::fleet::Fleet;
use kvloom_fleet::{WorkerSpec, metrics};
use kvloom_net::intake::Intake;
use prometheus_client::registry::Registry;
use serde_json::json;

use super::call::{Call, assign_id};
use super::forward::label;
use super::refusal::{error_response, exhausted, no_worker};
use super::{admin, auth, explain, failover, live, pool};
use crate::{ENCODE_HEADER, GatewayConfig};

/// Routes that generate nothing and that any worker of the model can answer. Only listed routes are forwarded, since
/// workers have others that reset caches, load weights or release leases.
const UTILITY_PATHS: [&str; 14] = [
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
];

/// The router as an HTTP proxy.
#[derive(Clone, Debug)]
pub struct Gateway {
    pub(super) config: Arc<GatewayConfig>,
    pub(super) fleet: Arc<Fleet>,
    pub(super) intake: Intake,
    pub(super) protocol: Arc<Protocol>,
    pub(super) tokenizer: Arc<Tokenizer>,
}

impl Gateway {
    /// Returns once each worker's health has been checked, so that the first request finds those that are up.
    pub async fn start(mut config: GatewayConfig, workers: Vec<WorkerSpec>) -> Self {
        if config.disagg.connector == Connector::Sglang {
            // Its decode workers cannot prefill.
            config.router.min_split_tokens = 0;
        }
        let protocol = Arc::new(Protocol::new(config.disagg.clone()));
        let intake = Intake::new(config.max_body_size, config.max_total_body_size);
        let gateway = Self {
            fleet: Fleet::start(config.router),
            intake,
            protocol,
            tokenizer: Arc::default(),
            config: Arc::new(config),
        };
        let members = workers.into_iter().filter_map(|worker| {
            gateway.enlist(worker).inspect_err(|known| tracing::warn!("{} is listed twice", known.name())).ok()
        });
        join_all(members.map(|member| gateway.watch(member))).await;
        if let Some(pool) = &gateway.config.pool {
            tokio::spawn(gateway.clone().follow_pool(pool.clone()));
        }
        gateway
    }

    /// The metrics page has the `kvloom_router_*` series and whatever is in `registry`.
    pub fn into_app(self, mut registry: Registry) -> axum::Router {
        metrics::register(&self.fleet, &mut registry);
        let registry = Arc::new(registry);
        let mut app = forwarded_routes();
        if self.config.pool.is_some() {
            app = app.route_layer(from_fn_with_state(self.clone(), pool::apply_policies));
        }
        app = app
            .route("/health", get(health))
            .route(live::PATH, get(live::figures))
            .route("/kvloom/explain", post(explain::explain))
            .route("/metrics", get(async move || metrics_response(&registry)))
            .fallback(async |uri: Uri| ApiError::unknown_route(uri.path()))
            .method_not_allowed_fallback(async |method: Method, uri: Uri| {
                ApiError::method_not_allowed(method.as_str(), uri.path())
            });
        let admin = admin::routes().route_layer(from_fn_with_state(self.clone(), auth::require_admin_key));
        kvloom_net::require_keys(app, &self.config.api_keys).merge(admin).route("/", get(live::page)).with_state(self)
    }
}

fn forwarded_routes() -> axum::Router<Gateway> {
    let inference = ApiType::ALL.map(|api| (api.path(), Some(api)));
    let utilities = ApiType::ALL.into_iter().filter_map(ApiType::render_path).chain(UTILITY_PATHS);
    let mut app = axum::Router::new();
    for (path, api) in inference.into_iter().chain(utilities.map(|path| (path, None))) {
        app = app.route(path, post(move |State(gateway), request| proxy(gateway, api, request)));
    }
    app.route("/v1/models", get(models))
        .route("/version", get(look_up))
        .route("/v1/responses/{id}", get(look_up))
        .route("/v1/responses/{id}/cancel", post(look_up))
}

async fn health(State(gateway): State<Gateway>) -> Result<(), ApiError> {
    gateway.fleet.serving().next().map(drop).ok_or_else(no_worker)
}

/// The server drops this future when the client hangs up, which cancels the request to the worker.
async fn proxy(gateway: Gateway, api: Option<ApiType>, mut request: Request) -> Response {
    let id = assign_id(request.headers_mut());
    let trace = request.headers().get("traceparent").cloned();
    let mut response = match Call::read(&gateway, api, request).await {
        Ok(mut call) => {
            if let Some(api) = api.filter(|_| gateway.config.events.is_some()) {
                let (request, demand) = (&call.request, Arc::make_mut(&mut call.demand));
                Box::pin(gateway.tokenize(api, request.headers(), request.body(), demand)).await;
            }
            let encoders = gateway.encode(&mut call).await;
            let mut response = gateway.forward(&call, Vec::new()).await;
            response.headers_mut().extend(encoders.map(|names| (ENCODE_HEADER, names)));
            failover::protect(&gateway, call, response)
        }
        Err(error) => error_response(api, error),
    };
    let worker = response.headers().get(WORKER_HEADER);
    tracing::debug!(?id, ?trace, ?worker, status = response.status().as_u16(), "answered");
    gateway.fleet.metrics.answered(response.status());
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

/// Every worker's models, each once. Workers that would not tell the router may yet tell a client with a key.
async fn models(State(gateway): State<Gateway>, request: Request) -> Response {
    let mut models: Vec<_> = gateway.fleet.serving().flat_map(|member| member.models.borrow().clone()).collect();
    if models.is_empty() {
        return look_up(State(gateway), request).await.into_response();
    }
    let mut listed = HashSet::new();
    models.retain(|model| listed.insert(model["id"].to_string()));
    Json(json!({"object": "list", "data": models})).into_response()
}

/// Asks the workers in order until one knows the thing. That is no load, and does not use up a worker's turn.
async fn look_up(State(gateway): State<Gateway>, request: Request) -> Result<Response, ApiError> {
    let call = Call::read(&gateway, None, request).await?;
    let mut answer = Err(no_worker());
    for member in gateway.fleet.serving() {
        match member.upstream.send(call.request.clone()).await {
            Ok(response) if response.status() != StatusCode::NOT_FOUND => return Ok(label(response, &member)),
            Ok(response) => answer = Ok(label(response, &member)),
            Err(SendError::Exhausted(cause)) => return Ok(exhausted(None, cause)),
            Err(SendError::Unreachable(_) | SendError::Failed(_)) => {}
        }
    }
    answer
}
