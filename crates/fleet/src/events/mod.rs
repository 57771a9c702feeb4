//! Follows workers' KV events over ZeroMQ, and hands them on, in order and without gaps, for a precise index.
//!
//! It knows no fleet and no router. A [`Subscription`] is one cache's stream: it dials the publisher, or is fed by a
//! [`Listener`] that publishers dial. A [`Tokenizer`] gets the token ids that a request is matched by.

mod follower;
mod listener;
mod live;
mod replay;
mod sources;
mod tokenizer;
mod translate;

use std::sync::Arc;

use kvloom_api::kv_events::Address;
use kvloom_route::CacheEvent;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use self::follower::Follower;
pub use self::listener::{Inbox, ListenError, Listener};
pub use self::sources::{BadRule, EventSources, Rule, SourceError};
pub use self::tokenizer::Tokenizer;

/// Where a cache's events come from as they happen.
#[derive(Debug)]
pub enum Live {
    Dial(Address),
    Listen(Inbox),
}

/// Clones count together.
#[derive(Clone, Debug, Default)]
pub struct EventCounters {
    /// 1 once the first replay is over, until the connection is lost. One that publishers dial is never seen to be.
    pub connected: Gauge,
    pub batches: Counter,
    /// Those of them that came by replay.
    pub replayed: Counter,
    /// Messages, batches and events that could not be read.
    pub malformed: Counter,
    /// Times that batches were missed for good.
    pub gaps: Counter,
}

/// Dropping it ends the subscription.
#[derive(Debug)]
pub struct Subscription {
    task: AbortHandle,
    restarted: Arc<Notify>,
    counters: EventCounters,
}

impl Subscription {
    /// `sink` is called with the events of one batch at a time. The first is [`CacheEvent::Lost`].
    pub fn start(live: Live, replay: Option<Address>, sink: impl FnMut(&[CacheEvent]) + Send + 'static) -> Self {
        let (restarted, counters) = (Arc::new(Notify::new()), EventCounters::default());
        let follower = Follower::new(replay, Box::new(sink), counters.clone());
        Self { task: tokio::spawn(live::follow(live, follower, restarted.clone())).abort_handle(), restarted, counters }
    }

    /// Starts again, because the worker has, or is down. A host that dies leaves its connections open and silent.
    pub fn restart(&self) {
        self.restarted.notify_waiters();
    }

    pub fn counters(&self) -> &EventCounters {
        &self.counters
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.task.abort();
    }
}
