//! Times a request, a step or a leg for the metrics, however it ends.

use std::time::Instant;

use axum::response::Response;
use kvloom_net::legs::held_by_body;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

/// Dropping it records the time.
#[must_use]
pub(crate) struct Timer {
    started: Instant,
    times: Histogram,
    running: Option<Gauge>,
}

impl Timer {
    pub(crate) fn since(started: Instant, times: Histogram) -> Self {
        Self { started, times, running: None }
    }

    pub(crate) fn start(times: Histogram) -> Self {
        Self::since(Instant::now(), times)
    }

    /// It counts as one in `running` for as long as it lasts.
    pub(crate) fn counted_in(mut self, running: Gauge) -> Self {
        running.inc();
        self.running = Some(running);
        self
    }

    /// Hands the timer to the body of `response`.
    pub(crate) fn until_end_of(self, response: Response) -> Response {
        held_by_body(response, self)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.times.observe(self.started.elapsed().as_secs_f64());
        self.running.iter().for_each(|running| _ = running.dec());
    }
}
