//! The metrics of llm-d's coordinator, with its labels and buckets.

use std::time::Instant;

use axum::response::Response;
use kvloom_api::series::{By, LabelLimit, Labels, family, labels, latencies, prompt_tokens, request_sizes, with_label};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::error::ErrorCode;
use crate::timer::Timer;

pub(super) struct Metrics {
    registry: Registry,
    models: LabelLimit,
    requests: By<Counter>,
    errors: By<Counter>,
    durations: By<Histogram>,
    sizes: By<Histogram>,
    input_tokens: By<Histogram>,
    running: By<Gauge>,
    paths: By<Counter>,
    step_durations: By<Histogram>,
    step_errors: By<Counter>,
    step_running: By<Gauge>,
    calls: By<Counter>,
    call_durations: By<Histogram>,
    probes: By<Counter>,
}

/// The metrics of the calls that one step makes.
#[derive(Clone)]
pub(super) struct Calls(Counter, Histogram);

impl Calls {
    pub(super) fn start(&self) -> Timer {
        self.0.inc();
        Timer::start(self.1.clone())
    }
}

/// One request's part in the metrics.
pub(super) struct Tracked<'a> {
    metrics: &'a Metrics,
    model: Labels,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let mut registry = Registry::with_prefix("llm_d_coordinator");
        let all = &mut registry;
        Self {
            models: LabelLimit::default(),
            requests: family(all, "request", "Clients' requests, malformed ones too", Counter::default),
            errors: family(all, "request_error", "Requests that failed", Counter::default),
            durations: family(all, "request_duration_seconds", "Time to the last byte", latencies),
            sizes: family(all, "request_size_bytes", "Bytes of requests", request_sizes),
            input_tokens: family(all, "request_input_tokens", "Tokens of rendered conversations", prompt_tokens),
            running: family(all, "request_running", "Requests in flight", Gauge::default),
            paths: family(all, "execution_path", "Requests, by the stages that ran", Counter::default),
            step_durations: family(all, "step_duration_seconds", "The time of a step", latencies),
            step_errors: family(all, "step_errors", "Steps that failed", Counter::default),
            step_running: family(all, "step_running", "Requests in a step", Gauge::default),
            calls: family(all, "upstream_request", "Calls that steps have made", Counter::default),
            call_durations: family(all, "upstream_request_duration_seconds", "The time of a call", latencies),
            probes: family(all, "conditional_decode_probes", "Tries at decode, by result", Counter::default),
            registry,
        }
    }

    pub(super) fn page(&self) -> Response {
        kvloom_api::metrics_response(&self.registry)
    }

    pub(super) fn calls(&self, step: &str) -> Calls {
        let step = labels([("upstream", step)]);
        Calls(self.calls.get_or_create_owned(&step), self.call_durations.get_or_create_owned(&step))
    }

    /// The request counts as running until the timer is dropped.
    pub(super) fn track(&self, arrived: Instant, model: Option<&str>, bytes: Option<usize>) -> (Tracked<'_>, Timer) {
        let [model] = self.models.admit([model.filter(|name| !name.is_empty()).unwrap_or("unknown")]);
        let model = vec![("model_name", model)];
        self.requests.get_or_create(&model).inc();
        bytes.inspect(|&bytes| self.sizes.get_or_create(&model).observe(bytes as f64));
        let timer = Timer::since(arrived, self.durations.get_or_create_owned(&model));
        let timer = timer.counted_in(self.running.get_or_create_owned(&model));
        (Tracked { metrics: self, model }, timer)
    }
}

impl Tracked<'_> {
    pub(super) fn failed(&self, code: ErrorCode) {
        self.metrics.errors.get_or_create(&with_label(&self.model, "error_code", code.name())).inc();
    }

    pub(super) fn rendered(&self, tokens: usize) {
        self.metrics.input_tokens.get_or_create(&self.model).observe(tokens as f64);
    }

    pub(super) fn decoded(&self, was_encoded: bool, was_prefilled: bool) {
        let path = match (was_encoded, was_prefilled) {
            (false, false) => "decode-only",
            (false, true) => "prefill-decode",
            (true, false) => "encode-decode",
            (true, true) => "encode-prefill-decode",
        };
        self.metrics.paths.get_or_create(&with_label(&self.model, "path", path)).inc();
    }

    pub(super) fn probed(&self, result: &str) {
        self.metrics.probes.get_or_create(&labels([("result", result)])).inc();
    }

    pub(super) fn start_step(&self, step: &str) -> Timer {
        let (Metrics { step_durations, step_running, .. }, step) = (self.metrics, labels([("step", step)]));
        Timer::start(step_durations.get_or_create_owned(&step)).counted_in(step_running.get_or_create_owned(&step))
    }

    pub(super) fn step_failed(&self, step: &str, code: ErrorCode) {
        self.metrics.step_errors.get_or_create(&labels([("step", step), ("error_code", code.name())])).inc();
    }
}
