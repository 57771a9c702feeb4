//! Computed prompts that wait for a decode worker.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use kvloom_engine::{Engine, Export};

use crate::exchange::random_id;
use crate::metrics::WorkerMetrics;

/// One request's prompts. Their blocks stay in the pool for as long as this lives.
pub(super) struct Lease {
    pub(super) engine: Engine,
    pub(super) metrics: Arc<WorkerMetrics>,
    pub(super) prompts: Vec<Export>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.metrics.kv.leases.dec();
    }
}

#[derive(Clone)]
pub(super) struct Leases {
    open: Arc<Mutex<HashMap<String, Lease>>>,
    duration: Duration,
}

impl Leases {
    pub(super) fn new(duration: Duration) -> Self {
        Self { open: Arc::default(), duration }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Lease>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens an empty lease. Its time runs from now, so that blocks are never held for longer, whatever happens to
    /// the request. The id is all that guards the KV, so it is 128 bits from the system's random source.
    pub(super) fn grant(&self, engine: Engine, metrics: Arc<WorkerMetrics>) -> Grant {
        let id = random_id();
        metrics.kv.leases.inc();
        self.lock().insert(id.clone(), Lease { engine, metrics, prompts: Vec::new() });
        let (leases, expiring) = (self.clone(), id.clone());
        tokio::spawn(async move {
            tokio::time::sleep(leases.duration).await;
            leases.take(&expiring).inspect(|lease| _ = lease.metrics.kv.expired_leases.inc());
        });
        Grant { leases: Some(self.clone()), id, block_ids: Vec::new(), tokens: 0 }
    }

    /// A lease can be taken once.
    pub(super) fn take(&self, id: &str) -> Option<Lease> {
        self.lock().remove(id)
    }
}

/// A lease that nobody else knows of yet. Dropping it ends the lease.
pub(super) struct Grant {
    leases: Option<Leases>,
    pub(super) id: String,
    pub(super) block_ids: Vec<u32>,
    pub(super) tokens: usize,
}

impl Grant {
    pub(super) fn add(&mut self, prompt: Export, tokens: usize) {
        self.block_ids.extend(prompt.block_ids());
        self.tokens += tokens;
        if let Some(lease) = self.leases.as_ref().map(Leases::lock).as_mut().and_then(|open| open.get_mut(&self.id)) {
            lease.prompts.push(prompt);
        }
    }

    /// Leaves the lease open for whoever gets its id.
    pub(super) fn hand_over(mut self) -> String {
        self.leases = None;
        self.id.clone()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.leases.iter().for_each(|leases| drop(leases.take(&self.id)));
    }
}
