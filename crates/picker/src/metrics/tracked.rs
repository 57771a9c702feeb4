//! One request's part in the metrics, from its arrival to its end.

use std::time::Instant;

use kvloom_api::series::{Labels, labels, with_label};
use kvloom_fleet::Route;
use kvloom_route::{Ending, RoutingRequest, Seconds, Usage};

use super::Metrics;
use crate::refusal::Refusal;
use crate::response::Relay;

const PREDICTOR: &str = "predicted-latency-producer";

pub(super) fn fairness_id(request: &RoutingRequest) -> &str {
    if request.tenant.is_empty() { "default-flow" } else { &request.tenant }
}

#[derive(Clone, Copy)]
enum Standing {
    Unscheduled,
    /// Since when it waits, and how long the scheduler took to take it in.
    Queued(Instant, Seconds),
    Running,
    Refused,
}

/// Dropping it takes the request out of the gauges.
pub(crate) struct Tracked<'a> {
    metrics: &'a Metrics,
    /// The model that the client named, the one that serves, the fairness id and the priority, in that order.
    labels: Labels,
    arrived: Instant,
    bytes: u64,
    /// The client's objectives for the first token and for each later one.
    targets: [Option<Seconds>; 2],
    standing: Standing,
    /// When the first chunk of the reply's body came, and the latest.
    chunks: Option<(Instant, Instant)>,
}

impl Metrics {
    pub(crate) fn track(&self, arrived: Instant, model: &str, request: &RoutingRequest, priority: i32) -> Tracked<'_> {
        let names = self.label_limit.admit([model, request.model.as_deref().unwrap_or(model), fairness_id(request)]);
        let values = names.into_iter().chain([priority.to_string()]);
        Tracked {
            metrics: self,
            labels: ["model_name", "target_model_name", "fairness_id", "priority"].into_iter().zip(values).collect(),
            arrived,
            bytes: request.bytes,
            targets: [request.first_token_target, request.token_target],
            standing: Standing::Unscheduled,
            chunks: None,
        }
    }

    pub(crate) fn tokenized(&self, time: Seconds) {
        self.time_plugin("DataProducer", "token-producer", time);
    }
}

impl Tracked<'_> {
    /// The scheduler has had the request since `started`. It counts as queued until [`Self::left_queue`].
    pub(crate) fn submitted(&mut self, started: Instant, request: &RoutingRequest) {
        let (metrics, time) = (self.metrics, started.elapsed().as_secs_f64());
        metrics.scheduling_time.observe(time);
        metrics.time_plugin("Scheduler", "kvloom-scheduler", time);
        if request.tokens.is_some() {
            metrics.index.looked_up(time);
        }
        self.standing = Standing::Queued(started, time);
        self.count_as_queued(1);
    }

    pub(crate) fn left_queue(&mut self, outcome: Result<&Route, &Refusal>) {
        self.end_wait(outcome.map_or_else(Refusal::queue_outcome, |_| "Dispatched"));
        self.standing = if outcome.is_ok() { Standing::Running } else { Standing::Refused };
        let Ok(Route { decode, prefill, encode, prediction, .. }) = outcome else { return };
        let (metrics, labels) = (&self.metrics.requests, &self.labels);
        metrics.placed.record(labels, |requests| _ = requests.inc());
        metrics.running.record(labels, |running| _ = running.inc());
        metrics.request_bytes.record(labels, |sizes| sizes.observe(self.bytes as f64));
        let stages = match (encode.is_empty(), prefill) {
            (true, None) => "decode-only",
            (true, Some(_)) => "prefill-decode",
            (false, None) => "encode-decode",
            (false, Some(_)) => "encode-prefill-decode",
        };
        metrics.decisions.get_or_create(&vec![labels[0].clone(), ("decision_type", stages.to_owned())]).inc();
        self.metrics.index.matched(prefill.as_ref().unwrap_or(decode).placement.prefix);
        if let Some(prediction) = prediction {
            let labels = self.predictor_labels();
            metrics.predicted_ttft.get_or_create(&labels).observe(prediction.first_token);
            prediction.per_token.inspect(|&time| metrics.predicted_tpot.get_or_create(&labels).observe(time));
        }
    }

    /// For each chunk of a good reply's body that is not empty. The first stands for the first token.
    pub(crate) fn chunk(&mut self, is_streamed: bool) {
        let (metrics, now) = (&self.metrics.requests, Instant::now());
        match self.chunks {
            None => {
                let time = (now - self.arrived).as_secs_f64();
                let labels = with_label(&self.labels, "streaming", &is_streamed.to_string());
                metrics.ttft.get_or_create(&labels).observe(time);
                self.judge("ttft", time, self.targets[0]);
            }
            Some((_, latest)) if is_streamed => {
                metrics.chunk_gaps.get_or_create(&self.labels).observe((now - latest).as_secs_f64());
            }
            Some(_) => {}
        }
        self.chunks.get_or_insert((now, now)).1 = now;
    }

    pub(crate) fn failed(self, code: &str) {
        self.metrics.requests.errors.record(&with_label(&self.labels, "error_code", code), |errors| _ = errors.inc());
    }

    pub(crate) fn answered(self, relay: &Relay, ending: Ending) {
        let (metrics, labels, now) = (&self.metrics.requests, &self.labels, Instant::now());
        let duration = (now - self.arrived).as_secs_f64();
        metrics.duration.record(labels, |durations| durations.observe(duration));
        metrics.response_bytes.record(labels, |sizes| sizes.observe(relay.bytes as f64));
        if !relay.status.is_success() {
            return self.failed("ModelServerError");
        }
        let Ending::Served(Some(Usage { prompt, cached, output })) = ending else { return };
        metrics.input_tokens.record(labels, |tokens| tokens.observe(prompt as f64));
        cached.inspect(|&cached| metrics.cached_tokens.get_or_create(labels).observe(cached as f64));
        if output > 0 {
            metrics.output_tokens.record(labels, |tokens| tokens.observe(output as f64));
            metrics.normalized_tpot.get_or_create(labels).observe(duration / output as f64);
        }
        if let Some((first, _)) = self.chunks.filter(|_| relay.is_streamed && output > 1) {
            let per_token = (now - first).as_secs_f64() / (output - 1) as f64;
            metrics.tpot.get_or_create(labels).observe(per_token);
            self.judge("tpot", per_token, self.targets[1]);
        }
    }

    fn judge(&self, kind: &str, time: Seconds, target: Option<Seconds>) {
        if let Some(target) = target {
            let labels = with_label(&self.predictor_labels(), "type", kind);
            self.metrics.requests.slo_violations.get_or_create(&labels).inc_by((time > target).into());
        }
    }

    fn predictor_labels(&self) -> Labels {
        [&labels([("plugin_name", PREDICTOR), ("plugin_type", PREDICTOR)])[..], &self.labels[..2]].concat()
    }

    fn count_as_queued(&self, change: i64) {
        let (queue, labels) =
            (&self.metrics.queue, with_label(&self.labels, "inference_pool", &self.metrics.pool_name));
        queue.requests.get_or_create(&labels).inc_by(change);
        queue.bytes.get_or_create(&labels).inc_by(change * self.bytes as i64);
    }

    fn end_wait(&self, outcome: &str) {
        let Standing::Queued(since, enqueue_time) = self.standing else { return };
        self.count_as_queued(-1);
        let (queue, mut labels) = (&self.metrics.queue, with_label(&self.labels, "outcome", outcome));
        queue.enqueue_time.get_or_create(&labels[2..].to_vec()).observe(enqueue_time);
        labels.push(("inference_pool", self.metrics.pool_name.clone()));
        queue.outcomes.get_or_create(&labels[3..].to_vec()).inc();
        queue.wait.get_or_create(&labels).observe(since.elapsed().as_secs_f64());
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        match self.standing {
            Standing::Queued(..) => self.end_wait("EvictedContextCancelled"),
            Standing::Running => self.metrics.requests.running.record(&self.labels, |running| _ = running.dec()),
            Standing::Unscheduled | Standing::Refused => {}
        }
    }
}
