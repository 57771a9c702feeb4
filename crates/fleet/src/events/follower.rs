//! Keeps one publisher's batches in order: it fills gaps by replay, skips repeats, and notices restarts.

use kvloom_api::kv_events::{Address, Batch, Message};
use kvloom_route::CacheEvent;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use xxhash_rust::xxh3::xxh3_64;

use super::replay::{Replay, ReplayFailed};
use super::translate::Translator;

/// The metrics of one subscription. Clones count together.
#[derive(Clone, Debug, Default)]
pub struct EventCounters {
    /// 1 once the first replay is over, until the connection is lost. One that publishers dial is never seen to be.
    pub connected: Gauge,
    pub batches: Counter,
    /// Batches that came by replay.
    pub replayed: Counter,
    /// Messages, batches and events that could not be read.
    pub malformed: Counter,
    /// Times that batches were missed for good.
    pub gaps: Counter,
    /// Times that a connection to the publisher was lost, or given up.
    pub reconnections: Counter,
    pub failed_dials: Counter,
}

pub(super) type Sink = Box<dyn FnMut(&[CacheEvent]) + Send>;

/// What a replay shows of a stream that has been silent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audit {
    Nothing,
    /// There were more batches. They have been handed on.
    Missed,
    /// The publisher is not the one that was being followed.
    Restarted,
}

pub(super) struct Follower {
    replay: Option<Address>,
    sink: Sink,
    counters: EventCounters,
    translator: Translator,
    /// The number of the last batch that was handed on, and the hash of its bytes, which include its time.
    last: Option<(u64, u64)>,
    /// The number of the last that came live. A replay may have run ahead of it.
    last_live: Option<u64>,
    failed_replays: u64,
}

impl Follower {
    pub(super) fn new(replay: Option<Address>, sink: Sink, counters: EventCounters) -> Self {
        Self {
            replay,
            sink,
            counters,
            translator: Translator::default(),
            last: None,
            last_live: None,
            failed_replays: 0,
        }
    }

    pub(super) fn counters(&self) -> &EventCounters {
        &self.counters
    }

    pub(super) fn disconnected(&mut self) {
        let was_connected = self.counters.connected.set(0) == 1;
        self.counters.reconnections.inc_by(was_connected.into());
        self.forget();
    }

    pub(super) async fn connected(&mut self) {
        self.audit().await;
        self.counters.connected.set(1);
    }

    pub(super) async fn receive(&mut self, message: Option<Message>) {
        let Some(message) = message else {
            self.counters.malformed.inc();
            return;
        };
        if self.has_restarted(&message) {
            self.forget();
        }
        self.last_live = Some(message.sequence);
        if message.sequence > self.next() && self.audit().await == Audit::Restarted {
            self.forget();
            self.audit().await;
        }
        if message.sequence >= self.next() {
            self.hand_on(&message);
        }
    }

    /// Replays from the last batch on, which shows too whether the publisher is still the same.
    pub(super) async fn audit(&mut self) -> Audit {
        let before = self.last;
        while let Some(address) = self.replay.clone() {
            let start = self.last;
            match self.replay_once(&address).await {
                Ok(true) => break,
                Ok(false) => return Audit::Restarted,
                // vLLM drops the replies that a slow reader has no room for, so a long replay can take several tries.
                Err(ReplayFailed) if self.last != start => {}
                Err(ReplayFailed) => {
                    self.failed_replays += 1;
                    if self.failed_replays.is_power_of_two() {
                        tracing::warn!(failures = self.failed_replays, "no replay of KV events from {address}");
                    }
                    break;
                }
            }
        }
        if self.last == before { Audit::Nothing } else { Audit::Missed }
    }

    /// Returns whether the publisher is the same.
    async fn replay_once(&mut self, address: &Address) -> Result<bool, ReplayFailed> {
        let mut replay = Replay::start(address, self.last.map_or(0, |(sequence, _)| sequence)).await?;
        let Some(first) = replay.next().await? else {
            if self.last.is_none() {
                // It has published nothing, so it holds nothing.
                (self.sink)(&[CacheEvent::Cleared]);
            }
            return Ok(self.last.is_none());
        };
        if first.sequence >= self.next() {
            self.replayed(&first);
        } else if self.last != Some(fingerprint(&first)) {
            return Ok(false);
        }
        while let Some(message) = replay.next().await? {
            if message.sequence != self.next() {
                return Err(ReplayFailed);
            }
            self.replayed(&message);
        }
        Ok(true)
    }

    fn has_restarted(&self, message: &Message) -> bool {
        self.last_live.is_some_and(|last| message.sequence <= last)
            || self.last.is_some_and(|last| last.0 == message.sequence && last != fingerprint(message))
    }

    fn replayed(&mut self, message: &Message) {
        self.counters.replayed.inc();
        self.hand_on(message);
    }

    fn hand_on(&mut self, message: &Message) {
        let mut events = Vec::new();
        if message.sequence == 0 {
            events.push(CacheEvent::Cleared);
        } else if message.sequence > self.next() {
            self.counters.gaps.inc();
            events.push(CacheEvent::Lost);
        }
        match Batch::decode(&message.payload) {
            Ok((batch, skipped)) => {
                self.counters.malformed.inc_by(skipped as u64);
                events.extend(batch.events.into_iter().filter_map(|event| self.translator.translate(event)));
            }
            // It may have held evictions.
            Err(_) => {
                self.counters.malformed.inc();
                events.push(CacheEvent::Lost);
            }
        }
        self.last = Some(fingerprint(message));
        (self.sink)(&events);
        self.counters.batches.inc();
    }

    fn forget(&mut self) {
        (self.last, self.last_live, self.translator) = Default::default();
        (self.sink)(&[CacheEvent::Lost]);
    }

    fn next(&self) -> u64 {
        self.last.map_or(0, |(sequence, _)| sequence + 1)
    }
}

fn fingerprint(message: &Message) -> (u64, u64) {
    (message.sequence, xxh3_64(&message.payload))
}
