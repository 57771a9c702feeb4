//! The router's own metrics.

use http::StatusCode;
use kvloom_route::{Miss, MissReason, PrefixMatch};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

type CountersBy<T> = Family<[(&'static str, T); 1], Counter>;

/// The metrics of the whole fleet.
#[derive(Debug)]
pub struct Metrics {
    pub(crate) responses: CountersBy<u16>,
    pub(crate) misses: CountersBy<&'static str>,
    pub(crate) missed_tokens: CountersBy<&'static str>,
    /// The counters of `misses` and of `missed_tokens` for each reason, so that a request looks none up.
    by_reason: [[Counter; 2]; MissReason::COMPUTED.len()],
    pub(crate) broken_streams: CountersBy<&'static str>,
    pub shed: Counter,
    pub untokenized: Counter,
    pub(crate) handed_over_tokens: Counter,
    pub(crate) warmed_tokens: Counter,
    pub queue_time: Histogram,
    pub first_token_time: Histogram,
    /// The time that the scheduler takes over each look at its queue that a timer sets off.
    pub cycle_time: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let (responses, misses, missed_tokens, broken_streams, shed, untokenized) = Default::default();
        let counter =
            |family: &CountersBy<_>, reason: MissReason| family.get_or_create_owned(&[("reason", reason.name())]);
        Self {
            by_reason: MissReason::COMPUTED.map(|reason| [counter(&misses, reason), counter(&missed_tokens, reason)]),
            responses,
            misses,
            missed_tokens,
            broken_streams,
            shed,
            untokenized,
            handed_over_tokens: Counter::default(),
            warmed_tokens: Counter::default(),
            queue_time: seconds(),
            first_token_time: seconds(),
            cycle_time: Histogram::new(exponential_buckets(0.000_01, 2.0, 15)),
        }
    }
}

impl Metrics {
    pub fn answered(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn stream_broke(&self, resumed: bool) {
        self.broken_streams.get_or_create(&[("outcome", if resumed { "resumed" } else { "failed" })]).inc();
    }

    pub fn missed(&self, miss: Miss) {
        let main_reason = miss.largest(&MissReason::COMPUTED);
        for (reason, [requests, tokens]) in MissReason::COMPUTED.into_iter().zip(&self.by_reason) {
            requests.inc_by((main_reason == Some(reason)).into());
            tokens.inc_by(miss.tokens(reason));
        }
    }
}

/// The metrics of one worker.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) requests: Counter,
    pub(crate) prompt_tokens: Counter,
    pub(crate) matched_tokens: Counter,
    pub(crate) pulled_tokens: Counter,
    pub(crate) loaded_tokens: Counter,
    pub failures: Counter,
}

impl Counters {
    pub(crate) fn placed(&self, prefix: PrefixMatch) {
        self.requests.inc();
        self.prompt_tokens.inc_by(prefix.total);
        self.matched_tokens.inc_by(prefix.matched);
        self.pulled_tokens.inc_by(prefix.pulled);
        self.loaded_tokens.inc_by(prefix.offloaded);
    }
}
