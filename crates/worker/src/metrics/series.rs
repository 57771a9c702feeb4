//! The counters, gauges and histograms of one worker.

use std::time::Duration;

use kvloom_engine::{Encoder, EncoderStats, Engine};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

/// What one worker counts itself. The engine's figures are read at each scrape.
pub(crate) struct WorkerMetrics {
    pub(super) engine: Engine,
    pub(super) labels: [(&'static str, String); 2],
    pub(super) prompt_tokens: Counter,
    pub(super) cached_tokens: Counter,
    pub(super) repaired_tokens: Counter,
    /// Indexed by [`Outcome`].
    pub(super) outcomes: [Counter; Outcome::ALL.len()],
    pub(super) histograms: Histograms,
    pub(crate) kv: KvMetrics,
    pub(super) serves_pulls: bool,
    /// The capacity of the disk tier, if there is one.
    pub(super) disk_tokens: Option<u64>,
    pub(crate) pinned_tokens: Gauge,
    pub(crate) images: ImageMetrics,
}

/// Where images' embeddings came from.
#[derive(Default)]
pub(crate) struct ImageMetrics {
    pub(super) encoder: Option<Encoder>,
    pub(crate) queries: Counter,
    pub(crate) hits: Counter,
    pub(crate) pulled: Counter,
    pub(crate) failed_pulls: Counter,
    pub(crate) loaded: Counter,
}

impl ImageMetrics {
    pub(super) fn encoder(&self) -> EncoderStats {
        self.encoder.as_ref().map(Encoder::stats).unwrap_or_default()
    }
}

/// KV that moved between workers, and to and from disk.
#[derive(Default)]
pub(crate) struct KvMetrics {
    pub(crate) leases: Gauge,
    pub(crate) expired_leases: Counter,
    pub(crate) served_blocks: Counter,
    pub(crate) pulled_blocks: Counter,
    pub(crate) failed_pulls: Counter,
    pub(crate) stored_blocks: Counter,
    pub(crate) loaded_blocks: Counter,
    pub(crate) failed_stores: Counter,
    /// From peers' caches. A decode leg's pull from its prefill worker is not among them.
    pub(crate) pulls: Transfers,
    pub(crate) loads: Transfers,
}

/// Totals from which a router learns a rate of transfer.
#[derive(Default)]
pub(crate) struct Transfers {
    pub(super) tokens: Counter,
    pub(super) seconds: Counter<f64>,
}

impl Transfers {
    /// A transfer that brought no token says nothing of the rate, and does not count.
    pub(crate) fn note(&self, tokens: usize, time: Duration) {
        if tokens > 0 {
            self.seconds.inc_by(time.as_secs_f64());
            self.tokens.inc_by(tokens as u64);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Stop,
    Length,
    Abort,
    Error,
}

impl Outcome {
    pub(super) const ALL: [Outcome; 4] = [Outcome::Stop, Outcome::Length, Outcome::Abort, Outcome::Error];

    pub(super) fn label(self) -> &'static str {
        match self {
            Outcome::Stop => "stop",
            Outcome::Length => "length",
            Outcome::Abort => "abort",
            Outcome::Error => "error",
        }
    }
}

pub(super) struct Histograms {
    pub(super) prompt_tokens: Histogram,
    pub(super) computed_tokens: Histogram,
    pub(super) generation_tokens: Histogram,
    pub(super) max_tokens: Histogram,
    pub(super) n: Histogram,
    pub(super) first_token: Histogram,
    pub(super) inter_token: Histogram,
    pub(super) per_token: Histogram,
    pub(super) end_to_end: Histogram,
    pub(super) queue: Histogram,
    pub(super) inference: Histogram,
    pub(super) prefill: Histogram,
    pub(super) decode: Histogram,
}

impl Histograms {
    pub(super) fn new(max_model_len: usize) -> Histograms {
        let counts = |most: usize| Histogram::new(ladder(0).take_while(|&bound| bound <= most as f64));
        let seconds = || Histogram::new(ladder(-3).take_while(|&bound| bound <= 1000.0));
        Histograms {
            prompt_tokens: counts(max_model_len),
            computed_tokens: counts(max_model_len),
            generation_tokens: counts(max_model_len),
            max_tokens: counts(max_model_len),
            n: counts(kvloom_api::limits::N),
            first_token: seconds(),
            inter_token: seconds(),
            per_token: seconds(),
            end_to_end: seconds(),
            queue: seconds(),
            inference: seconds(),
            prefill: seconds(),
            decode: seconds(),
        }
    }
}

/// 1, 2, 5, 10, 20, 50, ... times ten to the `first` power.
fn ladder(first: i32) -> impl Iterator<Item = f64> {
    (first..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
}
