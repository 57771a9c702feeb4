//! Where the workers are, from Kubernetes or from a file. Picker, router and sidecar all follow the same `Pool`.

mod file;
mod kubernetes;
mod objects;
mod rewrite;

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderMap;
use kvloom_net::headers::{OBJECTIVE, control};
use kvloom_route::Labels;
use tokio::sync::watch;

pub use self::file::{FileError, watch_file};
pub use self::kubernetes::{PoolQuery, Selection, watch_cluster};
pub use self::rewrite::Restorer;
use self::rewrite::Rewrites;

/// `None` while the pool is unknown or does not exist. Discovery ends when the last of these is dropped.
pub type PoolWatch = watch::Receiver<Option<Arc<Pool>>>;

#[derive(Debug, Default, PartialEq)]
pub struct Pool {
    /// The endpoints that are ready.
    pub endpoints: Vec<Endpoint>,
    /// The addresses and names of all its pods, ready or not.
    pub hosts: HashSet<String>,
    /// The labels of each ready pod in the scope of a rollout. A file of endpoints is its own scope.
    pub(crate) rollout: Vec<Labels>,
    /// The priority of each objective.
    objectives: HashMap<String, i32>,
    pub rewrites: Rewrites,
}

/// One port of a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// `NAMESPACE/NAME`, which no other has.
    pub name: String,
    pub pod: String,
    pub address: SocketAddr,
    /// The position of its port among the pool's.
    pub rank: usize,
    pub labels: Labels,
    pub node: Option<IpAddr>,
}

impl Pool {
    pub(crate) fn has_objectives(&self) -> bool {
        !self.objectives.is_empty()
    }

    /// The priority of the objective that a request names. Higher goes first.
    pub fn priority(&self, headers: &HeaderMap) -> Option<i32> {
        self.objectives.get(control(headers, OBJECTIVE)?).copied()
    }
}

/// Wakes the followers only if it is news.
fn publish(sender: &watch::Sender<Option<Arc<Pool>>>, pool: Option<Pool>) {
    if sender.borrow().as_deref() != pool.as_ref() {
        match &pool {
            Some(pool) => tracing::info!(endpoints = pool.endpoints.len(), "the pool has changed"),
            None => tracing::warn!("the pool is gone"),
        }
        sender.send_replace(pool.map(Arc::new));
    }
}
