//! Carries the scheduler's updates between replicas, through one stream in Valkey or Redis.
//!
//! Each replica appends its own updates and reads everybody's. Now and then one writes a checkpoint, which is a recap
//! of all that it knows, and trims the stream to that. So a replica that reads the stream from its start has caught
//! up. No request ever waits for the store.

mod entry;
mod link;
mod orders;
mod store;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, oneshot};

use self::link::Link;
use self::orders::Orders;
pub use self::store::{SharedState, SharedStateError};
use crate::Fleet;

/// A replica that has not caught up by then serves with what it has.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(10);

/// A fleet's side of the sharing.
#[derive(Debug, Default)]
pub(crate) struct Sharing {
    /// Notified when there is something to write.
    pub news: Notify,
    orders: Mutex<Orders>,
    has_caught_up: AtomicBool,
    pub up: Gauge,
    pub losses: Counter,
    pub malformed: Counter,
}

impl Fleet {
    /// Whether the replica has read the shared state, or has found that it cannot. True if none is shared.
    pub fn has_caught_up(&self) -> bool {
        self.config.shared_state.is_none() || self.sharing.has_caught_up.load(Relaxed)
    }

    /// Returns once the replica has caught up. If its pool is not known yet, it returns at once and catches up later,
    /// since what the store says of unknown workers would be lost.
    pub(crate) async fn start_sharing(self: &Arc<Self>) {
        let Some(store) = self.config.shared_state.clone() else { return };
        self.update(|scheduler, _| scheduler.share());
        let (fleet, mut pool, has_pool) = (Arc::downgrade(self), self.pool.subscribe(), self.config.pool.is_some());
        let catch_up = tokio::spawn(async move {
            if has_pool && pool.wait_for(Option::is_some).await.is_err() {
                return;
            }
            let (tried, has_tried) = oneshot::channel();
            tokio::spawn(Link::new(fleet.clone(), store).run(tried));
            _ = tokio::time::timeout(CATCH_UP_LIMIT, has_tried).await;
            fleet.upgrade().inspect(|fleet| fleet.sharing.has_caught_up.store(true, Relaxed));
        });
        if !has_pool || self.pool().is_some() {
            _ = catch_up.await;
        }
    }
}
