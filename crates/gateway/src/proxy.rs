//! One request's way through the router.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use bytes::Bytes;
use http::{HeaderValue, Request, Version};
use kvloom_api::{ApiError, ApiType, read_body};
use kvloom_route::{InFlight, Prompt};
use prometheus_client::registry::Registry;

use crate::body::CountedBody;
use crate::fleet::{Fleet, Member};
use crate::metrics::{FleetCollector, metrics_page};
use crate::upstream::SendError;
use crate::{GatewayConfig, Upstream, WORKER_HEADER, headers, health, prompt};

/// The router as an HTTP proxy.
#[derive(Clone, Debug)]
pub struct Gateway {
    config: GatewayConfig,
    fleet: Arc<Fleet>,
}

impl Gateway {
    /// Returns once each worker's health has been checked, so that the first request finds those that are up.
    pub async fn start(config: GatewayConfig, upstreams: Vec<Upstream>) -> Self {
        let fleet = Arc::new(Fleet::new(&config, upstreams));
        health::start(&fleet, config.health_interval).await;
        Self { config, fleet }
    }

    /// Answers `/health` and `/metrics` itself and passes every other request to a worker. The metrics page has the
    /// `kvloom_router_*` series and whatever is in `registry`.
    pub fn into_app(self, mut registry: Registry) -> axum::Router {
        registry.register_collector(Box::new(FleetCollector(self.fleet.clone())));
        let app = axum::Router::new().route("/health", get(health)).route("/metrics", metrics_page(registry));
        app.fallback(proxy).with_state(self)
    }

    /// A request that cannot be read is placed by load alone, and the worker says what is wrong with it.
    fn read_prompt(&self, request: &Request<Bytes>) -> Prompt {
        let api = ApiType::from_path(request.uri().path()).filter(|_| self.config.policy.reads_prompts());
        api.and_then(|api| prompt::read(api, request.body()).ok()).unwrap_or_default()
    }

    /// A query such as `GET /v1/models` is no load, and does not use up a worker's turn.
    fn choose(&self, request: &Request<Bytes>, prompt: &Prompt) -> Option<(&Member, Option<InFlight>)> {
        if request.method().is_safe() {
            self.fleet.first_up().map(|member| (member, None))
        } else {
            self.fleet.place(prompt).map(|(member, in_flight)| (member, Some(in_flight)))
        }
    }

    async fn forward(&self, request: Request<Bytes>) -> Result<Response, ApiError> {
        let prompt = self.read_prompt(&request);
        // Each failure to connect takes a worker out of the choice, so no more tries than this are of use.
        for _ in &self.fleet.members {
            let Some((member, in_flight)) = self.choose(&request, &prompt) else { break };
            match member.upstream.send(request.clone()).await.inspect_err(|_| _ = member.counters.failures.inc()) {
                Ok(response) => return Ok(relay(response, member, in_flight)),
                Err(SendError::Unreachable(cause)) => self.fleet.mark_down(member, &cause),
                Err(SendError::Failed(cause)) => {
                    let name = member.upstream.name();
                    return Err(ApiError::bad_gateway(format!("Worker {name} failed before it replied: {cause}.")));
                }
            }
        }
        Err(no_worker())
    }
}

async fn health(State(gateway): State<Gateway>) -> Result<(), ApiError> {
    gateway.fleet.first_up().map(drop).ok_or_else(no_worker)
}

/// The server drops this future when the client hangs up, which cancels the request to the worker.
async fn proxy(State(gateway): State<Gateway>, request: Request<Body>) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    let body = read_body(body, gateway.config.max_body_size).await?;
    headers::strip_for_worker(&mut head.headers);
    head.version = Version::HTTP_11;
    head.extensions.clear();
    gateway.forward(Request::from_parts(head, body)).await
}

fn relay(mut response: Response, member: &Member, in_flight: Option<InFlight>) -> Response {
    *response.version_mut() = Version::HTTP_11;
    headers::strip_hop_by_hop(response.headers_mut());
    if let Ok(name) = HeaderValue::from_str(member.upstream.name()) {
        response.headers_mut().insert(WORKER_HEADER, name);
    }
    match in_flight {
        Some(in_flight) => response.map(|body| Body::new(CountedBody { body, in_flight })),
        None => response,
    }
}

fn no_worker() -> ApiError {
    ApiError::unavailable("No worker is up.")
}
