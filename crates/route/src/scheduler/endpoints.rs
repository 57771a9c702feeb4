//! What a driver tells the scheduler about its workers.

use xxhash_rust::xxh3::xxh3_64;

use super::Scheduler;
use crate::endpoint::Endpoint;
use crate::{
    CacheEvent, CacheSize, EndpointId, Labels, Pod, Pulls, Role, Seconds, Status, Subset, TierSize, TransferTotals,
};

impl Scheduler {
    /// The endpoint is down until [`Self::set_up`] says otherwise.
    pub fn add(&mut self, pod: Pod) -> EndpointId {
        let id = EndpointId(self.endpoints_added);
        self.endpoints_added += 1;
        self.replicas.endpoints.insert(pod.key(), id);
        self.balancer.endpoints.add(id, pod);
        self.set_kv_format(id, None);
        self.set_tier(id, None);
        id
    }

    pub fn remove(&mut self, now: Seconds, id: EndpointId) {
        self.replicas.endpoints.retain(|_, known| *known != id);
        self.balancer.endpoints.remove(id);
        self.balancer.homes.evacuate(id.0);
        self.note_loss(now);
    }

    /// Returns whether that was news. An endpoint that goes down is assumed to lose its cache. Its load stands,
    /// since its requests have yet to end.
    pub fn set_up(&mut self, now: Seconds, id: EndpointId, up: bool) -> bool {
        let news = self.balancer.endpoints.update(id, |endpoint| std::mem::replace(&mut endpoint.up, up)) == Some(!up);
        if news && up {
            self.note_emptiness(now);
        } else if news {
            self.clear_cache(id);
            self.note_loss(now);
        }
        news
    }

    /// A draining endpoint is given no more requests. Others still pull from it.
    pub fn set_draining(&mut self, now: Seconds, id: EndpointId, draining: bool) {
        self.change(id, |endpoint| endpoint.draining = draining);
        if draining {
            self.balancer.homes.evacuate(id.0);
        }
        self.note_loss(now);
    }

    pub fn set_models(&mut self, now: Seconds, id: EndpointId, models: Vec<String>) {
        if self.balancer.endpoints.find(id).is_some_and(|endpoint| endpoint.models != models) {
            self.change(id, |endpoint| endpoint.models = models);
            self.note_loss(now);
        }
    }

    /// Without this, the size of an endpoint's cache is learned from its usage.
    pub fn set_cache_size(&mut self, id: EndpointId, size: CacheSize) {
        self.change(id, |endpoint| endpoint.index.set_size(size));
    }

    /// The endpoint's own account of its slower tier. With `None`, the config's stands.
    pub fn set_tier(&mut self, id: EndpointId, size: Option<TierSize>) {
        let size = size.or(self.config.tier);
        self.change(id, |endpoint| {
            endpoint.index.set_tier(size);
            endpoint.precise.expect_tier(size.is_some());
        });
    }

    /// The format of the endpoint's KV, if it says that it can pull from and serve the endpoints of that format.
    pub fn set_kv_format(&mut self, id: EndpointId, format: Option<&str>) {
        let format = match self.config.pulls {
            Pulls::Off => None,
            Pulls::ByFormat => format,
            Pulls::All => format.or(Some("")),
        };
        self.change(id, |endpoint| endpoint.format = format.map(|format| xxh3_64(format.as_bytes())));
    }

    /// Whether one endpoint may be told to pull KV from another.
    pub fn can_pull(&self, to: EndpointId, from: EndpointId) -> bool {
        let endpoints = &self.balancer.endpoints;
        endpoints.find(to).zip(endpoints.find(from)).is_some_and(|(to, from)| to.can_pull_from(from))
    }

    /// A reading of the endpoint's counters of pulls and loads. Without any, their speeds are learned from first tokens.
    pub fn report_transfers(&mut self, id: EndpointId, totals: TransferTotals) {
        self.change(id, |endpoint| endpoint.transfers.read(totals, endpoint.index.ratio()));
    }

    /// The endpoint has restarted, or its cache was reset.
    pub fn clear_cache(&mut self, id: EndpointId) {
        self.change(id, |endpoint| {
            endpoint.index.clear();
            endpoint.worth = Default::default();
        });
        self.moved.forget(id);
        self.balancer.homes.evacuate(id.0);
    }

    /// The endpoint is one data-parallel rank of a worker.
    pub fn set_rank(&mut self, id: EndpointId, rank: usize) {
        self.change(id, |endpoint| endpoint.rank = Some(rank));
    }

    /// The endpoint runs short and urgent prompts between the chunks of a long one, so those are not held for it.
    pub fn set_interleaving(&mut self, id: EndpointId) {
        self.change(id, |endpoint| endpoint.interleaves = true);
    }

    /// What the endpoint has reported of its cache. From the first call on, requests with tokens match precisely.
    pub fn apply_events(&mut self, id: EndpointId, events: &[CacheEvent]) {
        self.change(id, |endpoint| events.iter().for_each(|event| endpoint.precise.apply(event)));
    }

    /// Returns whether the labels could be changed in place. A pod whose roles change must be added anew.
    pub fn relabel(&mut self, id: EndpointId, labels: &Labels) -> bool {
        let keeps_roles = |pod: &&mut Pod| Role::ALL.iter().all(|&role| pod.takes(role) == role.is_taken_by(labels));
        self.pod_mut(id).filter(keeps_roles).map(|pod| pod.labels.clone_from(labels)).is_some()
    }

    /// For the driver to enter what it has scraped.
    pub fn pod_mut(&mut self, id: EndpointId) -> Option<&mut Pod> {
        self.balancer.endpoints.pod_mut(id)
    }

    pub fn pods(&self) -> impl ExactSizeIterator<Item = &Pod> + Clone {
        self.balancer.endpoints.iter().map(|endpoint| &endpoint.pod)
    }

    pub fn status(&self, now: Seconds, id: EndpointId) -> Option<Status> {
        self.balancer.endpoints.find(id).map(|endpoint| endpoint.status(now, self.balancer.homes.pinned(id.0)))
    }

    /// The size of all approximate indexes, in the blocks that llm-d's metrics count.
    pub fn indexed_blocks(&self) -> u64 {
        self.balancer.endpoints.iter().map(|endpoint| endpoint.index.tokens() / self.config.blocks.tokens).sum()
    }

    /// Any pod of `subset`, for a request that has no body to go by. One that decodes is preferred.
    pub fn any(&mut self, subset: Option<&Subset>) -> Option<&Pod> {
        let pods = self.balancer.endpoints.iter().map(|endpoint| &endpoint.pod).filter(|pod| pod.is_in(subset));
        pods.max_by_key(|pod| (pod.takes(Role::Decode), self.rng.u32(..)))
    }

    /// Whether no endpoint takes requests.
    pub(super) fn is_empty(&self) -> bool {
        !self.balancer.endpoints.iter().any(Endpoint::takes_requests)
    }

    /// Follows a change that may have left waiting requests with fewer endpoints.
    fn note_loss(&mut self, now: Seconds) {
        self.note_emptiness(now);
        self.refuse_stranded(now);
    }

    fn note_emptiness(&mut self, now: Seconds) {
        let is_empty = self.is_empty();
        self.flow_control.iter_mut().for_each(|control| control.set_pool_empty(now, is_empty));
    }

    fn change(&mut self, id: EndpointId, change: impl FnOnce(&mut Endpoint)) {
        self.balancer.endpoints.update(id, change);
    }
}
