//! The endpoint picker: Envoy's external processor, which tells it where each request goes.
//!
//! An `Exchange` follows one request's stream of messages. Its body becomes a `Job` for the `Scheduler` of
//! `kvloom-route`, which the `Dispatcher` keeps behind a lock and a clock. `members` keeps that in step with the pool.
#![forbid(unsafe_code)]

mod dispatcher;
mod exchange;
mod feeds;
mod grpc;
mod health;
mod members;
mod metrics;
mod page;
mod proto;
mod refusal;
mod replies;
mod request;
mod response;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use axum::response::IntoResponse;
use axum::routing::get;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use kvloom_config::PickerConfig;
use kvloom_fleet::Cluster;
use kvloom_fleet::discovery::PoolWatch;
use kvloom_net::intake::Intake;
use kvloom_net::{ServerTls, Timeouts};
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::dispatcher::Dispatcher;
use self::members::Members;
use self::metrics::Metrics;
use self::tokens::Tokens;

#[derive(Clone, Debug)]
pub struct PickerOptions {
    /// For the metrics.
    pub pool_name: String,
    /// The least pause between two fetches of a worker's page.
    pub refresh_interval: Duration,
    /// Older readings are left out of the pool's averages.
    pub stale_after: Duration,
    /// In bytes, as are the next two. They bound one gRPC message, and this a request's whole body.
    pub max_body_size: usize,
    pub max_receive_size: usize,
    pub max_send_size: usize,
    /// In bytes, for all request bodies in flight together. More get 503.
    pub max_total_body_size: usize,
    /// How long a request's body may take to arrive.
    pub body_timeout: Duration,
    pub obeys_subsets: bool,
    /// Whether the processor's own port answers health checks, and always with SERVING.
    pub health_on_processor_port: bool,
    /// Whether this replica leads, if there is an election.
    pub leads: Option<watch::Receiver<bool>>,
}

impl Default for PickerOptions {
    fn default() -> Self {
        Self {
            pool_name: String::new(),
            refresh_interval: Duration::from_millis(50),
            stale_after: Duration::from_secs(2),
            max_body_size: kvloom_api::limits::BODY_BYTES,
            max_receive_size: 4 << 20,
            max_send_size: usize::MAX,
            max_total_body_size: kvloom_api::limits::TOTAL_BODY_BYTES,
            body_timeout: Timeouts::default().client,
            obeys_subsets: true,
            health_on_processor_port: false,
            leads: None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PickerError(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Serving,
    /// It is unready, and serves whoever still comes.
    Draining,
    /// Requests that wait are turned away.
    Closing,
}

pub struct Picker {
    config: PickerConfig,
    options: PickerOptions,
    intake: Intake,
    dispatcher: Arc<Dispatcher>,
    members: Arc<Members>,
    tokens: Tokens,
    metrics: Arc<Metrics>,
    phase: watch::Sender<Phase>,
}

impl Picker {
    pub async fn start(
        config: PickerConfig,
        options: PickerOptions,
        pool: PoolWatch,
    ) -> Result<Arc<Self>, PickerError> {
        let metrics = Arc::new(Metrics::new());
        let dispatcher = Dispatcher::start(config.plan.clone(), metrics.clone());
        let members = Members::start(&config.data, options.refresh_interval, dispatcher.clone(), pool).await?;
        let tokens = Tokens::new(&config.data)?;
        Ok(Arc::new(Self {
            config,
            intake: Intake::new(options.max_body_size, options.max_total_body_size),
            options,
            dispatcher,
            members,
            tokens,
            metrics,
            phase: watch::Sender::new(Phase::Serving),
        }))
    }

    /// Fails the readiness check from now on.
    pub fn drain(&self) {
        self.phase.send_replace(Phase::Draining);
    }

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
                    proto::PROCESS => exchange::run(&picker, call).await,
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

    /// With a `gate`, only those whom that cluster allows to get `/metrics` may.
    pub fn metrics_app(self: Arc<Self>, gate: Option<Cluster>) -> axum::Router {
        let page = async move |headers: HeaderMap| {
            let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
            let status = match (&gate, token) {
                (None, _) => StatusCode::OK,
                (Some(_), None) => StatusCode::UNAUTHORIZED,
                (Some(cluster), Some(token)) => cluster.review(token, "/metrics").await.unwrap_or_else(|error| {
                    tracing::warn!("cannot review a request for the metrics: {error}");
                    StatusCode::INTERNAL_SERVER_ERROR
                }),
            };
            if status == StatusCode::OK {
                self.metrics.page(&self.dispatcher, &self.options)
            } else {
                status.into_response()
            }
        };
        axum::Router::new().route("/metrics", get(page))
    }

    /// `None` for a service that it does not have.
    fn health(&self, service: &str) -> Option<bool> {
        let is_ready = *self.phase.borrow() == Phase::Serving && self.members.pool().is_some();
        match (&self.options.leads, service) {
            (None, _) => Some(is_ready),
            (Some(_), health::LIVENESS) => Some(true),
            (Some(leads), "" | health::READINESS | proto::SERVICE) => Some(is_ready && *leads.borrow()),
            (Some(_), _) => None,
        }
    }
}
