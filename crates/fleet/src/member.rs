//! A worker, or one data-parallel rank of it, as the fleet knows it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use http::HeaderValue;
use kvloom_net::Upstream;
use kvloom_route::{CacheSize, EndpointId, Role};
use serde_json::Value;
use tokio::sync::watch;

use crate::events::{EventCounters, Subscription};
use crate::metrics::Counters;
use crate::models;

/// A worker that is given by hand, and not found by discovery.
#[derive(Debug)]
pub struct WorkerSpec {
    pub upstream: Upstream,
    pub role: Role,
    /// The size of each rank's cache. If it is not given, the worker's metrics are asked.
    pub cache: Option<CacheSize>,
}

#[derive(Debug)]
pub struct Member {
    pub id: EndpointId,
    /// The last stage of a request that it takes. `None` if its labels name no known role.
    pub role: Option<Role>,
    pub upstream: Arc<Upstream>,
    /// `HOST:PORT`, as a gateway or a sidecar is told it.
    pub address: String,
    /// Its worker's name, ready for a response.
    pub header: HeaderValue,
    /// The entries of its `/v1/models`.
    pub models: watch::Sender<Arc<Vec<Value>>>,
    /// Whether it takes each [`Role`].
    pub(crate) stages: [bool; 3],
    /// Whether the size of its cache was given, and so stands against its metrics.
    pub(crate) has_fixed_cache: bool,
    /// Whether it is a kvloom engine that says that it can pull and serve KV.
    pub(crate) serves_pulls: AtomicBool,
    /// Whether the operator or the pool has told it to leave.
    pub(crate) is_dismissed: AtomicBool,
    /// Whether its last health check said that it is shutting down.
    pub(crate) is_stopping: AtomicBool,
    /// Held while its worker's cache is being handed over.
    pub(crate) handing_over: tokio::sync::Mutex<()>,
    pub(crate) counters: Counters,
    /// Set if it publishes KV events.
    pub(crate) events: OnceLock<Subscription>,
}

impl Member {
    pub fn name(&self) -> &str {
        self.upstream.name()
    }

    /// `None` unless it publishes KV events.
    pub fn event_counters(&self) -> Option<&EventCounters> {
        self.events.get().map(Subscription::counters)
    }

    /// Whether it can offer its cache to others. The engines in this process come and go together.
    pub(crate) fn hands_over(&self) -> bool {
        self.serves_pulls.load(Relaxed) && self.upstream.url().is_some()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_dismissed.load(Relaxed) || self.is_stopping.load(Relaxed)
    }

    /// Whether its `/v1/models` has the name. `None` if it has listed no models.
    pub fn lists(&self, model: &str) -> Option<bool> {
        let entries = self.models.borrow();
        (!entries.is_empty()).then(|| models::lists(&entries, model))
    }

    /// The names of its models, sorted, so that workers of the same models have equal lists.
    pub fn model_ids(&self) -> Vec<String> {
        let mut ids: Vec<_> = models::names(&self.models.borrow()).collect();
        ids.sort_unstable();
        ids
    }
}
