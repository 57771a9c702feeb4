//! The metrics of Envoy's gRPC streams, of which each request has one.

use std::time::Instant;

use kvloom_api::series::{By, labels};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use super::names::Names;
use crate::grpc::Status;

const DURATIONS: [f64; 14] = [0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0];

pub(crate) struct StreamMetrics {
    open: Gauge,
    duration: Histogram,
    ended: By<Counter>,
}

impl StreamMetrics {
    pub(super) fn new(names: &mut Names) -> Self {
        Self {
            open: names.add("extproc_streams_inflight", "Open ext_proc streams", Gauge::default()),
            duration: names.add("extproc_stream_duration_seconds", "A stream's life", Histogram::new(DURATIONS)),
            ended: names.family("extproc_streams", "Ended ext_proc streams, by gRPC status", Counter::default),
        }
    }

    /// Runs one stream. It must be polled to its end, as a task of its own is.
    pub(crate) async fn count(&self, stream: impl Future<Output = Result<(), Status>>) -> Result<(), Status> {
        let started = Instant::now();
        self.open.inc();
        let outcome = stream.await;
        self.open.dec();
        self.duration.observe(started.elapsed().as_secs_f64());
        let code = outcome.as_ref().err().unwrap_or(&Status::OK).name;
        self.ended.get_or_create(&labels([("code", code)])).inc();
        outcome
    }
}
