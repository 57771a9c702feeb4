//! llm-d's metrics, with its labels and buckets. Each has its `llm_d_epp_` name, and most an older one too.

mod index;
mod names;
mod pool;
mod queue;
mod requests;
mod streams;
mod tracked;

use std::sync::Arc;

use axum::response::Response;
use kvloom_api::metrics_response_of;
use kvloom_api::series::{By, LabelLimit, labels, scheduling_times};
use kvloom_fleet::{Fleet, pages};
use prometheus_client::metrics::histogram::Histogram;

use self::index::IndexMetrics;
use self::names::{EXTENSION, Names};
use self::queue::QueueMetrics;
use self::requests::RequestMetrics;
use self::streams::StreamMetrics;
pub(crate) use self::tracked::Tracked;
use crate::PickerOptions;

pub(crate) struct Metrics {
    names: Names,
    pool_name: String,
    label_limit: LabelLimit,
    requests: RequestMetrics,
    queue: QueueMetrics,
    index: IndexMetrics,
    scheduling_time: Histogram,
    plugin_time: By<Histogram>,
    pub streams: StreamMetrics,
}

impl Metrics {
    pub(crate) fn new(fleet: &Arc<Fleet>, pool_name: String) -> Self {
        let mut names = Names::default();
        pages::register_metrics(fleet, &mut names.registry);
        names.add("datalayer_poll_errors", "Failed fetches of workers' pages", fleet.metrics.poll_errors.clone());
        names.add("datalayer_extract_errors", "Pages that lacked a series", fleet.metrics.extract_errors.clone());
        let scheduling_time = scheduling_times();
        names.both("scheduler_e2e_duration_seconds", EXTENSION, "Time to place or queue a request", &scheduling_time);
        Self {
            pool_name,
            label_limit: LabelLimit::default(),
            requests: RequestMetrics::new(&mut names),
            queue: QueueMetrics::new(&mut names, fleet),
            index: IndexMetrics::new(&mut names, fleet),
            streams: StreamMetrics::new(&mut names),
            plugin_time: names.family("plugin_duration_seconds", "Time to tokenize, and to schedule", scheduling_times),
            scheduling_time,
            names,
        }
    }

    /// The scheduler reads no clock, so all of its plugins together count as one.
    fn time_plugin(&self, extension_point: &str, plugin: &str, seconds: f64) {
        let labels = labels([("extension_point", extension_point), ("plugin_type", plugin), ("plugin_name", plugin)]);
        self.plugin_time.get_or_create(&labels).observe(seconds);
    }

    /// The series that describe the present are read from the fleet at each scrape, so none outlives its pod.
    pub(crate) fn page(&self, fleet: &Fleet, options: &PickerOptions) -> Response {
        let mut present = Names::default();
        fleet.peek(|scheduler, now| {
            pool::describe_load(&mut present, scheduler, now, options);
            pool::describe_saturation(&mut present, scheduler, now, &self.pool_name);
            pool::describe_legs(&mut present, scheduler, &self.label_limit);
            pool::describe_rollout(&mut present, scheduler);
        });
        index::describe(&mut present, fleet);
        metrics_response_of(&[&self.names.registry, &present.registry])
    }
}
