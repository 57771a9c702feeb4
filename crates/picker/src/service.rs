//! The picker's three ports: Envoy's, the health checks' and the operator's.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::StatusCode;
use http::header::AUTHORIZATION;
use kvloom_fleet::{Cluster, pages};
use kvloom_net::{ServerTls, Timeouts};
use tokio::net::TcpListener;

use crate::picker::Phase;
use crate::{Picker, exchange, grpc, health, proto};

impl Picker {
    /// Serves Envoy until `stop` resolves, and then gives the requests in flight a while to end.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, tls: Option<ServerTls>, stop: impl Future<Output = ()>) {
        let stop = async {
            stop.await;
            self.phase.send_replace(Phase::Closing);
        };
        let picker = self.clone();
        let answer = move |call: grpc::Call| {
            let picker = picker.clone();
            async move {
                match call.path.as_str() {
                    proto::PROCESS => picker.metrics.streams.count(exchange::run(&picker, call)).await,
                    _ if picker.options.health_on_processor_port => health::answer(call, |_| Some(true)).await,
                    _ => Err(grpc::Status::unimplemented()),
                }
            }
        };
        let limits = (self.options.max_receive_size, self.options.max_send_size);
        grpc::serve(listener, tls, limits, Timeouts::default(), answer, stop).await;
    }

    /// Serves `grpc.health.v1`, without TLS.
    pub async fn serve_health(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let answer = move |call| {
            let picker = self.clone();
            async move { health::answer(call, |service| picker.health(service)).await }
        };
        grpc::serve(listener, None, (health::MAX_MESSAGE_BYTES, usize::MAX), Timeouts::default(), answer, stop).await;
    }

    /// The metrics, the live page and explanations. With a `gate`, each path is served only to those whom that cluster
    /// allows to get it.
    pub fn operator_app(self: Arc<Self>, gate: Option<Cluster>) -> axum::Router {
        type This = State<Arc<Picker>>;
        axum::Router::new()
            .route("/metrics", get(async |State(this): This| this.metrics.page(&this.fleet, &this.options)))
            .route(pages::LIVE_PATH, get(async |State(this): This| pages::live_figures(&this.fleet, None, &[])))
            .route(
                pages::EXPLAIN_PATH,
                post(async |State(this): This, request: Request| {
                    pages::explain(&this.fleet, &this.intake, request).await
                }),
            )
            .route_layer(from_fn_with_state(gate, require_access))
            .route("/", get(async || pages::live_page(true)))
            .with_state(self)
    }

    /// Whether a gRPC service is serving. `None` if the picker has no such service.
    fn health(&self, service: &str) -> Option<bool> {
        let is_ready =
            *self.phase.borrow() == Phase::Serving && self.fleet.pool().is_some() && self.fleet.has_caught_up();
        match (&self.options.leads, service) {
            (None, _) => Some(is_ready),
            (Some(_), health::LIVENESS) => Some(true),
            (Some(leads), "" | health::READINESS | proto::SERVICE) => Some(is_ready && *leads.borrow()),
            (Some(_), _) => None,
        }
    }
}

async fn require_access(State(gate): State<Option<Cluster>>, request: Request, next: Next) -> Response {
    let token = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let path = request.uri().path();
    let status = match (&gate, token) {
        (None, _) => StatusCode::OK,
        (Some(_), None) => StatusCode::UNAUTHORIZED,
        (Some(cluster), Some(token)) => cluster.review(token, path).await.unwrap_or_else(|error| {
            tracing::warn!("cannot review a request for {path}: {error}");
            StatusCode::INTERNAL_SERVER_ERROR
        }),
    };
    if status == StatusCode::OK { next.run(request).await } else { status.into_response() }
}
