//! The metrics of llm-d's sidecar, with its labels and buckets. Only requests that are split have stages.

use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;
use kvloom_api::ApiType;
use kvloom_api::series::{By, family, labels};
use kvloom_disagg::{Address, Failure, LeaseRelease, Link, SendError};
use kvloom_route::Role;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::timer::Timer;

const DURATIONS: [f64; 15] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

#[derive(Debug)]
pub(super) struct Metrics {
    requests: By<Counter>,
    splits: By<Counter>,
    errors: By<Counter>,
    /// The time of each [`Role`]'s stage.
    durations: [Histogram; 3],
}

impl Metrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let registry = registry.sub_registry_with_prefix("llm_d_disagg_sidecar");
        let durations = Role::ALL.map(|stage| {
            let times = Histogram::new(DURATIONS);
            registry.register(format!("{}_duration_seconds", stage.name()), "The time of the stage", times.clone());
            times
        });
        let errors = family(registry, "request_errors", "Stages that failed", Counter::default as fn() -> Counter);
        Role::ALL.iter().for_each(|stage| _ = errors.get_or_create_owned(&labels([("stage", stage.name())])));
        Self {
            requests: family(registry, "requests", "Requests to the inference APIs", Counter::default),
            splits: family(registry, "disagg_requests", "Requests that were split, by their stages", Counter::default),
            errors,
            durations,
        }
    }

    pub(super) fn received(&self, api: ApiType) {
        let name = match api {
            // llm-d's sidecar has one handler for both.
            ApiType::Chat | ApiType::Completions => "chat_completions",
            ApiType::Responses => "responses",
            ApiType::Messages => "messages",
            ApiType::Generate => "generate",
        };
        self.requests.get_or_create(&labels([("api_type", name)])).inc();
    }

    pub(super) fn split(&self, encodes: bool, prefills: bool) {
        let stages = [("encode", encodes), ("prefill", prefills), ("decode", true)];
        let stages = Vec::from_iter(stages.into_iter().filter_map(|(name, runs)| runs.then_some(name)));
        self.splits.get_or_create(&labels([("disagg_type", &stages.join("-"))])).inc();
    }

    pub(super) fn failed(&self, stage: Role) {
        self.errors.get_or_create(&labels([("stage", stage.name())])).inc();
    }

    /// Counts the error, if any, of a request whose legs have run.
    pub(super) fn ended(&self, outcome: &Result<Response, Failure>) {
        match outcome {
            Ok(reply) if reply.status().is_success() => {}
            Err(Failure::Prefill(_)) => self.failed(Role::Prefill),
            Ok(_) | Err(Failure::Decode(_) | Failure::DecodeMalformed(_)) => self.failed(Role::Decode),
        }
    }

    pub(super) fn timer(&self, stage: Role) -> Timer {
        Timer::start(self.durations[stage as usize].clone())
    }

    /// `link`, with each leg timed until its reply ends.
    pub(super) fn timed(&self, stage: Role, link: Arc<dyn Link>) -> Arc<dyn Link> {
        Arc::new(TimedLink { link, times: self.durations[stage as usize].clone() })
    }
}

struct TimedLink {
    link: Arc<dyn Link>,
    times: Histogram,
}

impl Link for TimedLink {
    fn address(&self) -> Address {
        self.link.address()
    }

    fn rank(&self) -> Option<usize> {
        self.link.rank()
    }

    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(async move {
            let timer = Timer::start(self.times.clone());
            Ok(timer.until_end_of(self.link.send(request).await?))
        })
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.link.send_to_port(port, request)
    }

    fn release(&self, lease: LeaseRelease) -> BoxFuture<'_, Result<Response, SendError>> {
        self.link.release(lease)
    }
}
