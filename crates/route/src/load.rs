//! The work that an endpoint has been given and has not finished.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Tokens;

/// An endpoint's load at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u64,
    /// Uncached prompt tokens of the requests that have shown no output yet.
    pub queued_prefill: Tokens,
}

/// Invariant: only an [`InFlight`] changes these, so they are the sum over those alive.
#[derive(Debug, Default)]
pub(crate) struct LoadCounters {
    requests: AtomicU64,
    queued_prefill: AtomicU64,
}

impl LoadCounters {
    pub(crate) fn read(&self) -> Load {
        Load { requests: self.requests.load(Relaxed), queued_prefill: self.queued_prefill.load(Relaxed) }
    }
}

/// Counts a request against its endpoint until dropped, so that no way of ending can forget to give it back.
#[derive(Debug)]
#[must_use]
pub struct InFlight {
    counters: Arc<LoadCounters>,
    prefill: Tokens,
}

impl InFlight {
    pub(crate) fn new(counters: Arc<LoadCounters>, prefill: Tokens) -> Self {
        counters.requests.fetch_add(1, Relaxed);
        counters.queued_prefill.fetch_add(prefill, Relaxed);
        Self { counters, prefill }
    }

    /// Notes that output has appeared, so the prompt is computed. Later calls do nothing.
    pub fn prefilled(&mut self) {
        if self.prefill > 0 {
            self.counters.queued_prefill.fetch_sub(std::mem::take(&mut self.prefill), Relaxed);
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.prefilled();
        self.counters.requests.fetch_sub(1, Relaxed);
    }
}
