//! The metrics of requests that wait in the picker, under flow control or under the default policy.

use kvloom_api::series::{By, scheduling_times};
use kvloom_fleet::Fleet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Metric;

use super::names::{EXTENSION, Names};

const WAITS: [f64; 16] =
    [0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

pub(super) struct QueueMetrics {
    pub requests: By<Gauge>,
    pub bytes: By<Gauge>,
    pub wait: By<Histogram>,
    pub enqueue_time: By<Histogram>,
    pub outcomes: By<Counter>,
}

fn family<M>(names: &mut Names, name: &str, help: &str, new: fn() -> M) -> By<M>
where
    By<M>: Metric,
{
    names.family_of_both(&format!("flow_control_{name}"), EXTENSION, help, new)
}

impl QueueMetrics {
    pub(super) fn new(names: &mut Names, fleet: &Fleet) -> Self {
        let cycle_time = &fleet.metrics.cycle_time;
        names.both("flow_control_dispatch_cycle_duration_seconds", EXTENSION, "Time to look at the queue", cycle_time);
        Self {
            requests: family(names, "queue_size", "Requests that wait in the picker", Gauge::default),
            bytes: family(names, "queue_bytes", "Bytes of waiting bodies", Gauge::default),
            wait: family(names, "request_queue_duration_seconds", "Time spent waiting", || Histogram::new(WAITS)),
            enqueue_time: family(names, "request_enqueue_duration_seconds", "Time to queue", scheduling_times),
            outcomes: names.family("flow_control_requests", "Requests that have left the queue", Counter::default),
        }
    }
}
