//! The metrics of the prefix indexes, and of the KV events that feed the precise one.

use kvloom_api::series::{By, labels, prompt_tokens, with_label};
use kvloom_fleet::Fleet;
use kvloom_route::{PrefixMatch, Seconds};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, linear_buckets};

use super::names::{EXTENSION, Level, Names};

const LOOKUP_TIMES: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

pub(super) struct IndexMetrics {
    hit_ratio: Histogram,
    prompt_tokens: By<Histogram>,
    matched_tokens: By<Histogram>,
    /// Set if the index is precise.
    lookups: Option<(Counter, Histogram)>,
}

impl IndexMetrics {
    pub(super) fn new(names: &mut Names, fleet: &Fleet) -> Self {
        let hit_ratio = Histogram::new(linear_buckets(0.0, 0.1, 11));
        names.both("prefix_indexer_hit_ratio", EXTENSION, "The matched part of a prompt", &hit_ratio);
        let lookups = fleet.config.events.is_some().then(|| {
            names.add("kv_cache_index_admissions", "Blocks that events stored", fleet.metrics.stored_blocks.clone());
            names.add("kv_cache_index_evictions", "Blocks that events removed", fleet.metrics.removed_blocks.clone());
            let time = Histogram::new(LOOKUP_TIMES);
            (
                names.add("kv_cache_index_lookup_requests", "Requests that had tokens to look up", Counter::default()),
                names.add("kv_cache_index_lookup_latency_seconds", "Time to look up and schedule a request", time),
            )
        });
        Self {
            hit_ratio,
            lookups,
            prompt_tokens: names.family("prefix_prompt_tokens", "Tokens of placed prompts", prompt_tokens),
            matched_tokens: names.family("prefix_predicted_cached_tokens", "Matched tokens of prompts", prompt_tokens),
        }
    }

    /// For a request that has its token ids.
    pub(super) fn looked_up(&self, time: Seconds) {
        if let Some((count, times)) = &self.lookups {
            count.inc();
            times.observe(time);
        }
    }

    /// `prefix` is what the worker that computes the prompt holds.
    pub(super) fn matched(&self, prefix: PrefixMatch) {
        if prefix.total == 0 {
            return;
        }
        let plugin =
            if self.lookups.is_some() { "precise-prefix-cache-producer" } else { "approx-prefix-cache-producer" };
        let labels = labels([("plugin_name", plugin), ("plugin_type", plugin)]);
        self.hit_ratio.observe(prefix.matched as f64 / prefix.total as f64);
        self.prompt_tokens.get_or_create(&labels).observe(prefix.total as f64);
        self.matched_tokens.get_or_create(&labels).observe(prefix.matched as f64);
    }
}

pub(super) fn describe(names: &mut Names, fleet: &Fleet) {
    let size = Level::default();
    size.set(fleet.peek(|scheduler, _| scheduler.indexed_blocks()) as f64);
    names.both("prefix_indexer_size", EXTENSION, "Blocks in the approximate index", &size);
    if fleet.config.events.is_none() {
        return;
    }
    let subscribers = names.add("kv_cache_events_active_subscribers", "Streams of KV events", Level::default());
    let [messages, reconnections, errors]: [By<Counter>; 3] = [
        ("messages_received", "Batches of KV events"),
        ("subscriber_reconnections", "Lost connections to a publisher"),
        ("zmq_errors", "Failed dials, and unreadable messages"),
    ]
    .map(|(name, help)| names.family(&format!("kv_cache_events_{name}"), help, Counter::default));
    for (member, _) in fleet.members() {
        let Some(counters) = member.event_counters() else { continue };
        let pod = labels([("pod_identifier", &member.address)]);
        subscribers.inc();
        messages.get_or_create(&pod).inc_by(counters.batches.get());
        reconnections.get_or_create(&pod).inc_by(counters.reconnections.get());
        for (operation, counter) in [("connect", &counters.failed_dials), ("recv", &counters.malformed)] {
            errors.get_or_create(&with_label(&pod, "operation", operation)).inc_by(counter.get());
        }
    }
}
