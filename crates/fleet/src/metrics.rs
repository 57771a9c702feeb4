//! The router's own metrics.

use http::StatusCode;
use kvloom_api::series::{Labels, labels, scheduling_times};
use kvloom_config::Extractor;
use kvloom_route::{CacheEvent, Miss, MissReason, PrefixMatch};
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
    /// The blocks that KV events have stored, and those that they have removed.
    pub stored_blocks: Counter,
    pub removed_blocks: Counter,
    /// Fetches of a config's feeds that failed, by the type of the source.
    pub poll_errors: Family<Labels, Counter>,
    /// Fetched pages that lacked what a config's extractor reads, by the types of the source and the extractor.
    pub extract_errors: Family<Labels, Counter>,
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
            cycle_time: scheduling_times(),
            stored_blocks: Counter::default(),
            removed_blocks: Counter::default(),
            poll_errors: Family::default(),
            extract_errors: Family::default(),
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

    pub(crate) fn count_blocks(&self, events: &[CacheEvent]) {
        for event in events {
            let (counter, hashes) = match event {
                CacheEvent::Stored(blocks) => (&self.stored_blocks, &blocks.hashes),
                CacheEvent::Copied(hashes, _) | CacheEvent::StoredInGroup { hashes, .. } => {
                    (&self.stored_blocks, hashes)
                }
                CacheEvent::Removed(hashes, _) | CacheEvent::RemovedFromGroup { hashes, .. } => {
                    (&self.removed_blocks, hashes)
                }
                CacheEvent::Cleared | CacheEvent::Lost => continue,
            };
            counter.inc_by(hashes.len() as u64);
        }
    }

    /// The counters of the feeds that `extractor` reads.
    pub(crate) fn feed_errors(&self, extractor: &Extractor) -> FeedErrors {
        let [source, extractor] = extractor.plugin_types();
        let (source, extractor) = (("source_type", source), ("extractor_type", extractor));
        FeedErrors {
            polls: self.poll_errors.get_or_create_owned(&labels([source])),
            extracts: self.extract_errors.get_or_create_owned(&labels([source, extractor])),
        }
    }

    pub fn missed(&self, miss: Miss) {
        let main_reason = miss.largest(&MissReason::COMPUTED);
        for (reason, [requests, tokens]) in MissReason::COMPUTED.into_iter().zip(&self.by_reason) {
            requests.inc_by((main_reason == Some(reason)).into());
            tokens.inc_by(miss.tokens(reason));
        }
    }
}

pub(crate) struct FeedErrors {
    pub polls: Counter,
    pub extracts: Counter,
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
