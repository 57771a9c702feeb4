//! The operator's adds and drains. For each worker, the latest stands in every replica.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use kvloom_net::{BaseUrl, Upstream};
use kvloom_route::Role;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use crate::{Fleet, WorkerSpec};

/// With orders for more workers than this, the oldest is forgotten.
const MAX_ORDERS: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Order {
    /// The worker's URL.
    worker: String,
    /// Microseconds since 1970, and later than the last order that its replica knew for the worker.
    time: u64,
    action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Action {
    Add(Role),
    /// A later pod at the same address has another name, and is not drained.
    Drain {
        pod: String,
    },
}

#[derive(Debug, Default)]
pub(super) struct Orders {
    latest: BTreeMap<String, Order>,
    /// The workers whose latest orders have yet to be written.
    unwritten: Vec<String>,
}

impl Orders {
    pub(super) fn all(&self) -> Vec<Order> {
        self.latest.values().cloned().collect()
    }

    pub(super) fn take_news(&mut self) -> Vec<Order> {
        self.unwritten.drain(..).filter_map(|worker| self.latest.get(&worker).cloned()).collect()
    }

    /// Returns whether the order is later than the one that was known.
    fn note(&mut self, order: &Order) -> bool {
        let is_news = self.latest.get(&order.worker).is_none_or(|known| known.time < order.time);
        if is_news {
            self.latest.insert(order.worker.clone(), order.clone());
        }
        if self.latest.len() > MAX_ORDERS
            && let Some(oldest) = self.latest.values().min_by_key(|order| order.time).cloned()
        {
            self.latest.remove(&oldest.worker);
            self.unwritten.retain(|worker| *worker != oldest.worker);
        }
        is_news
    }
}

impl Fleet {
    /// Tells the other replicas that the operator has added a worker here, or called off its drain.
    pub fn share_add(&self, worker: &str, role: Role) {
        self.share_order(worker, Action::Add(role));
    }

    /// Tells the other replicas that the operator has drained a worker here.
    pub fn share_drain(&self, worker: &str) {
        self.share_order(worker, Action::Drain { pod: self.pod_name(worker).unwrap_or_else(|| worker.to_owned()) });
    }

    /// Acts on a peer's order. If that adds a worker, returns its first health check.
    pub(super) fn follow_order(self: &Arc<Self>, order: Order) -> Option<JoinHandle<()>> {
        self.orders().note(&order).then_some(())?;
        let (Order { worker, action, .. }, known) = (&order, self.pod_name(&order.worker));
        match action {
            Action::Drain { pod } => _ = known.as_ref() == Some(pod) && self.set_draining(worker, true),
            Action::Add(_) if known.is_some() => _ = self.set_draining(worker, false),
            Action::Add(role) => {
                let url: BaseUrl = worker.parse().ok()?;
                if !self.config.shared_state.as_ref()?.follows_adds {
                    tracing::warn!("another replica has added {url}; this one has no --admin-key, so it does not");
                    return None;
                }
                let upstream = Upstream::network(&[url]).ok()?.pop()?;
                return Some(tokio::spawn(self.add(WorkerSpec { upstream, role: *role, cache: None }).ok()?));
            }
        }
        None
    }

    pub(super) fn orders(&self) -> MutexGuard<'_, Orders> {
        self.sharing.orders.lock()
    }

    fn share_order(&self, worker: &str, action: Action) {
        if self.config.shared_state.is_none() {
            return;
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let mut orders = self.orders();
        let time = orders.latest.get(worker).map_or(now, |known| now.max(known.time.saturating_add(1)));
        orders.note(&Order { worker: worker.to_owned(), time, action });
        if !orders.unwritten.iter().any(|known| known == worker) {
            orders.unwritten.push(worker.to_owned());
        }
        self.sharing.news.notify_one();
    }

    fn pod_name(&self, worker: &str) -> Option<String> {
        let state = &mut *self.lock();
        let member = state.members.values().find(|member| member.upstream.worker() == worker)?;
        Some(state.scheduler.pod_mut(member.id)?.name.clone())
    }
}
