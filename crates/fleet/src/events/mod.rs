//! Follows workers' KV events over ZeroMQ, and hands them on, in order and without gaps, for a precise index.
//!
//! It knows no fleet and no router. A [`Subscription`] is one cache's stream: it dials the publisher, or is fed by a
//! [`Listener`] that publishers dial. A [`Tokenizer`] gets the token ids that a request is matched by.

mod follower;
mod listener;
mod live;
mod replay;
mod restate;
mod sources;
mod tokenizer;
mod translate;

use std::sync::Arc;

use kvloom_api::kv_events::Address;
use kvloom_route::CacheEvent;
use tokio::sync::Notify;
use tokio::task::JoinSet;

pub use self::follower::EventCounters;
use self::follower::Follower;
pub use self::listener::{Inbox, ListenError, Listener};
pub use self::live::Live;
pub use self::sources::{BadRule, EventSources, Rule, SourceError};
pub use self::tokenizer::Tokenizer;

/// One cache's stream of events, which is followed until this is dropped.
#[derive(Debug)]
pub struct Subscription {
    _task: JoinSet<()>,
    restarted: Arc<Notify>,
    counters: EventCounters,
}

impl Subscription {
    /// `sink` is called with the events of one batch at a time. The first is [`CacheEvent::Lost`].
    pub fn start(live: Live, replay: Option<Address>, sink: impl FnMut(&[CacheEvent]) + Send + 'static) -> Self {
        let (restarted, counters) = (Arc::new(Notify::new()), EventCounters::default());
        let follower = Follower::new(replay, Box::new(sink), counters.clone());
        Self { _task: JoinSet::from_iter([live::follow(live, follower, restarted.clone())]), restarted, counters }
    }

    /// Starts again, because the worker has, or is down. A host that dies leaves its connections open and silent.
    pub fn restart(&self) {
        self.restarted.notify_waiters();
    }

    pub fn counters(&self) -> &EventCounters {
        &self.counters
    }
}
