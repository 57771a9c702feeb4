//! llm-d's metrics. Each has its `llm_d_epp_` name and its older one, which existing dashboards ask for.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use axum::response::Response;
use kvloom_api::metrics_response_of;
use kvloom_fleet::{Fleet, Route, pages};
use kvloom_route::{Ending, Pod, Role, RoutingRequest};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets, linear_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::refusal::Refusal;
use crate::response::Relay;

/// Clients choose the names of models and flows. Past this many combinations, new ones count as `other`.
const MAX_COMBINATIONS: usize = 1000;
const MAX_LABEL_CHARS: usize = 256;
const DEFAULT_FLOW: &str = "default-flow";
const OBJECTIVE: &str = "inference_objective";
const EXTENSION: &str = "inference_extension";

type Labels = Vec<(&'static str, String)>;
type Level = Gauge<f64, AtomicU64>;
type By<M> = Family<Labels, M, fn() -> M>;

/// The older name of a request's metric has no fairness id and no priority.
struct Twin<M>(By<M>, By<M>);

impl<M> Twin<M> {
    fn record(&self, labels: &Labels, record: impl Fn(&M)) {
        record(&self.0.get_or_create(labels));
        let older = labels.iter().filter(|(name, _)| !["fairness_id", "priority"].contains(name));
        record(&self.1.get_or_create(&older.cloned().collect()));
    }
}

struct Names(Registry);

impl Names {
    fn both<M: Metric + Clone>(&mut self, name: &str, prefix: &str, help: &str, metric: M) -> M {
        self.0.register(format!("llm_d_epp_{name}"), help, metric.clone());
        self.0.register(format!("{prefix}_{name}"), help, metric.clone());
        metric
    }

    fn family<M>(&mut self, name: String, help: &str, new: fn() -> M) -> By<M>
    where
        By<M>: Metric,
    {
        let family = By::new_with_constructor(new);
        self.0.register(name, help, family.clone());
        family
    }

    fn twin<M>(&mut self, [name, older]: [&str; 2], help: &str, new: fn() -> M) -> Twin<M>
    where
        By<M>: Metric,
    {
        Twin(self.family(format!("llm_d_epp_{name}"), help, new), self.family(older.to_owned(), help, new))
    }

    fn of_requests<M>(&mut self, name: &str, older: &str, help: &str, new: fn() -> M) -> Twin<M>
    where
        By<M>: Metric,
    {
        self.twin([name, &format!("{OBJECTIVE}_{older}")], help, new)
    }
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 22))
}

fn moments() -> Histogram {
    Histogram::new(exponential_buckets(0.000_01, 2.0, 15))
}

fn counts() -> Histogram {
    Histogram::new(exponential_buckets(1.0, 4.0, 15))
}

pub(crate) struct Metrics {
    registry: Registry,
    combinations: Mutex<HashSet<[String; 3]>>,
    requests: Twin<Counter>,
    errors: Twin<Counter>,
    running: Twin<Gauge>,
    duration: Twin<Histogram>,
    /// The sizes of requests, then of responses.
    sizes: [Twin<Histogram>; 2],
    tokens: [Twin<Histogram>; 2],
    first_token: By<Histogram>,
    queued: By<Gauge>,
    queued_bytes: By<Gauge>,
    queue_time: By<Histogram>,
    decisions: By<Counter>,
    hit_ratio: Histogram,
    pub scheduling_time: Histogram,
}

impl Metrics {
    pub(crate) fn new(fleet: &Arc<Fleet>) -> Self {
        let mut names = Names(Registry::default());
        pages::register_metrics(fleet, &mut names.0);
        let cycle_time = fleet.metrics.cycle_time.clone();
        names.both("flow_control_dispatch_cycle_duration_seconds", EXTENSION, "Time to look at the queue", cycle_time);
        let scheduling_time =
            names.both("scheduler_e2e_duration_seconds", EXTENSION, "Time to place or queue a request", moments());
        names.both(
            "flow_control_request_enqueue_duration_seconds",
            EXTENSION,
            "Time to queue a request",
            scheduling_time.clone(),
        );
        let level = || By::<Gauge>::new_with_constructor(Gauge::default);
        let (queue_time, decisions) = (By::new_with_constructor(seconds), By::new_with_constructor(Counter::default));
        let hit_ratio = Histogram::new(linear_buckets(0.0, 0.1, 11));
        Self {
            combinations: Mutex::default(),
            requests: names.of_requests("request", "request", "Requests that were placed", Counter::default),
            errors: names.of_requests("request_error", "request_error", "Requests that failed", Counter::default),
            running: names.of_requests("request_running", "running_requests", "Requests in flight", Gauge::default),
            duration: names.of_requests(
                "request_duration_seconds",
                "request_duration_seconds",
                "Time to the last byte",
                seconds,
            ),
            sizes: [
                names.of_requests("request_size_bytes", "request_sizes", "Bytes of request bodies", counts),
                names.of_requests("response_size_bytes", "response_sizes", "Bytes of response bodies", counts),
            ],
            tokens: [
                names.of_requests("request_input_tokens", "input_tokens", "Prompt tokens", counts),
                names.of_requests("request_output_tokens", "output_tokens", "Generated tokens", counts),
            ],
            first_token: names.family("llm_d_epp_request_ttft_seconds".into(), "Time to first token", seconds),
            queued: names.both("flow_control_queue_size", EXTENSION, "Requests that wait in the picker", level()),
            queued_bytes: names.both("flow_control_queue_bytes", EXTENSION, "Bytes of waiting bodies", level()),
            queue_time: names.both(
                "flow_control_request_queue_duration_seconds",
                EXTENSION,
                "Time spent waiting",
                queue_time,
            ),
            decisions: names.both(
                "disagg_decision",
                "llm_d_inference_scheduler",
                "Requests, by their stages",
                decisions,
            ),
            hit_ratio: names.both("prefix_indexer_hit_ratio", EXTENSION, "The matched part of a prompt", hit_ratio),
            scheduling_time,
            registry: names.0,
        }
    }

    /// The request counts as queued until [`Tracked::left_queue`].
    pub(crate) fn track(&self, arrived: Instant, model: &str, request: &RoutingRequest, priority: i32) -> Tracked<'_> {
        let target = request.model.as_deref().unwrap_or(model);
        let flow = if request.tenant.is_empty() { DEFAULT_FLOW } else { &request.tenant };
        let mut names = [model, target, flow].map(|name| name.chars().take(MAX_LABEL_CHARS).collect::<String>());
        let mut combinations = self.combinations.lock();
        if combinations.len() < MAX_COMBINATIONS {
            combinations.insert(names.clone());
        } else if !combinations.contains(&names) {
            names.fill("other".to_owned());
        }
        let values = names.into_iter().chain([priority.to_string()]);
        let labels = ["model_name", "target_model_name", "fairness_id", "priority"].into_iter().zip(values).collect();
        let (bytes, standing) = (request.bytes, Standing::Queued(Instant::now()));
        let tracked = Tracked { metrics: self, labels, arrived, bytes, standing };
        tracked.count_as_queued(1);
        tracked
    }

    /// The pool's gauges are read from the scheduler at each scrape.
    pub(crate) fn page(&self, fleet: &Fleet, pool: &str, stale_after: Duration) -> Response {
        let (mut names, pool) = (Names(Registry::default()), pool.to_owned());
        fleet.peek(|scheduler, now| {
            let is_fresh = |pod: &&Pod| now - pod.read_at <= stale_after.as_secs_f64();
            let fresh = scheduler.pods().filter(is_fresh);
            let mean =
                |read: fn(&Pod) -> f64| fresh.clone().map(read).sum::<f64>() / fresh.clone().count().max(1) as f64;
            for (name, older, value) in [
                ("average_kv_cache_utilization", "average_kv_cache_utilization", mean(|pod| pod.readings.kv_usage)),
                ("average_queue_size", "average_queue_size", mean(|pod| pod.readings.waiting)),
                ("ready_endpoints", "ready_pods", scheduler.pods().len() as f64),
            ] {
                let gauge = names.twin(
                    [name, &format!("inference_pool_{older}")],
                    "A figure of the whole pool",
                    Level::default,
                );
                gauge.record(&vec![("name", pool.clone())], |gauge| _ = gauge.set(value));
            }
            let per_endpoint = ["per_endpoint_queue_size", "inference_pool_per_pod_queue_size"];
            let Twin(newer, older) = names.twin(per_endpoint, "Requests that wait in a worker", Level::default);
            for pod in scheduler.pods() {
                let name = pod.name.split_once('/').map_or(&*pod.name, |(_, name)| name);
                for (family, key) in [(&newer, "model_server_endpoint"), (&older, "model_server_pod")] {
                    family
                        .get_or_create(&vec![("name", pool.clone()), (key, name.to_owned())])
                        .set(pod.readings.waiting);
                }
            }
            let saturation = By::<Level>::new_with_constructor(Level::default);
            let saturation = names.both("flow_control_pool_saturation", EXTENSION, "Saturation; 1 is full", saturation);
            for stage in [Role::Prefill, Role::Decode] {
                let labels = vec![("inference_pool", pool.clone()), ("stage", stage.name().to_owned())];
                scheduler.saturation(now, stage).inspect(|&value| _ = saturation.get_or_create(&labels).set(value));
            }
            names
                .both("prefix_indexer_size", EXTENSION, "Blocks in the index", Level::default())
                .set(scheduler.indexed_blocks() as f64);
        });
        metrics_response_of(&[&self.registry, &names.0])
    }
}

#[derive(Clone, Copy)]
enum Standing {
    Queued(Instant),
    Running,
    Refused,
}

/// One request's part in the metrics. Dropping it takes it out of the gauges.
pub(crate) struct Tracked<'a> {
    metrics: &'a Metrics,
    labels: Labels,
    arrived: Instant,
    bytes: u64,
    standing: Standing,
}

impl Tracked<'_> {
    pub(crate) fn left_queue(&mut self, outcome: Result<&Route, &Refusal>) {
        let Standing::Queued(since) = self.standing else { return };
        let (metrics, labels) = (self.metrics, &self.labels);
        let word = outcome.map_or_else(|refusal| refusal.reason.unwrap_or("rejected"), |_| "Dispatched");
        metrics.queue_time.get_or_create(&self.with("outcome", word)).observe(since.elapsed().as_secs_f64());
        self.count_as_queued(-1);
        self.standing = if outcome.is_ok() { Standing::Running } else { Standing::Refused };
        let Ok(Route { decode, prefill, encode, .. }) = outcome else { return };
        let prefix = decode.placement.prefix;
        metrics.requests.record(labels, |requests| _ = requests.inc());
        metrics.running.record(labels, |running| _ = running.inc());
        metrics.sizes[0].record(labels, |sizes| sizes.observe(self.bytes as f64));
        let stages = match (encode.is_empty(), prefill) {
            (true, None) => "decode-only",
            (true, Some(_)) => "prefill-decode",
            (false, None) => "encode-decode",
            (false, Some(_)) => "encode-prefill-decode",
        };
        metrics.decisions.get_or_create(&vec![labels[0].clone(), ("decision_type", stages.to_owned())]).inc();
        if prefix.total > 0 {
            metrics.hit_ratio.observe(prefix.matched as f64 / prefix.total as f64);
        }
    }

    pub(crate) fn first_token(&self) {
        self.metrics.first_token.get_or_create(&self.labels).observe(self.arrived.elapsed().as_secs_f64());
    }

    pub(crate) fn failed(self, code: &str) {
        self.metrics.errors.record(&self.with("error_code", code), |errors| _ = errors.inc());
    }

    pub(crate) fn answered(self, relay: &Relay, ending: Ending) {
        let (metrics, labels) = (self.metrics, &self.labels);
        if !relay.status.is_success() {
            return self.failed("ModelServerError");
        }
        metrics.duration.record(labels, |durations| durations.observe(self.arrived.elapsed().as_secs_f64()));
        metrics.sizes[1].record(labels, |sizes| sizes.observe(relay.bytes as f64));
        if let Ending::Served(Some(usage)) = ending {
            for (tokens, count) in metrics.tokens.iter().zip([usage.prompt, usage.output]) {
                tokens.record(labels, |tokens| tokens.observe(count as f64));
            }
        }
    }

    fn with(&self, name: &'static str, value: &str) -> Labels {
        self.labels.iter().cloned().chain([(name, value.to_owned())]).collect()
    }

    fn count_as_queued(&self, change: i64) {
        self.metrics.queued.get_or_create(&self.labels).inc_by(change);
        self.metrics.queued_bytes.get_or_create(&self.labels).inc_by(change * self.bytes as i64);
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        match self.standing {
            Standing::Queued(_) => self.count_as_queued(-1),
            Standing::Running => self.metrics.running.record(&self.labels, |running| _ = running.dec()),
            Standing::Refused => {}
        }
    }
}
