//! Staying alive after the signal to stop, for as long as a router is handing the cache over.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::State;

/// With no offer asked for and no pull served for this long, no router is coming.
const QUIET: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

/// A worker's progress in stopping. It is `None` until the signal.
#[derive(Default)]
pub(crate) struct Drain(Mutex<Option<Stopping>>);

#[derive(Clone, Copy)]
struct Stopping {
    /// When a router last asked for offers, or else when the signal came.
    asked: Instant,
    is_done: bool,
}

impl Drain {
    fn lock(&self) -> MutexGuard<'_, Option<Stopping>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.lock().is_some()
    }

    pub(super) fn offers_asked(&self) {
        self.lock().iter_mut().for_each(|stopping| stopping.asked = Instant::now());
    }

    pub(super) fn done(&self) {
        self.lock().iter_mut().for_each(|stopping| stopping.is_done = true);
    }

    /// Resolves when the worker of these `ranks` may stop listening: at once, unless a router has labelled its requests.
    pub(crate) async fn run(&self, ranks: &[Arc<State>]) {
        if !ranks.iter().any(|rank| rank.ledger.has_labels.load(SeqCst)) {
            return;
        }
        ranks.iter().for_each(|rank| rank.ledger.forget_old_offers(Instant::now()));
        *self.lock() = Some(Stopping { asked: Instant::now(), is_done: false });
        tracing::info!("stopping once the cache has been handed over");
        while !self.has_ended(ranks) {
            tokio::time::sleep(POLL).await;
        }
    }

    fn has_ended(&self, ranks: &[Arc<State>]) -> bool {
        let Some(Stopping { asked, is_done }) = *self.lock() else { return true };
        let pulls = ranks[0].options.channel.as_ref().map(|channel| channel.tickets.activity()).unwrap_or_default();
        let is_busy = |rank: &Arc<State>| rank.ledger.running.load(SeqCst) > 0 || rank.metrics.kv.leases.get() > 0;
        let is_quiet = pulls.last.map_or(asked, |last| last.max(asked)).elapsed() >= QUIET;
        // Whoever sends requests without asking for offers has not noticed, and stops only when the port closes.
        !pulls.is_serving && (is_quiet || is_done && !pulls.has_unused_tickets && !ranks.iter().any(is_busy))
    }
}
