//! llm-d's flow control: an admission stage, in which requests wait while the pool is saturated.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use lru::LruCache;

use super::flow_config::{Band, Fairness, FlowControl, Limits, Order, ProgramAware};
use super::order::Charge;
use super::{ADMISSION, Flows, Place, Queue, Wait};
use crate::profiles::cycle::{position, range};
use crate::{RequestId, RoutingRequest, Seconds};

/// Each arrival lets one request go, and so does each tick, which paces a long queue while metrics catch up.
const TICK: Seconds = 0.001;
/// The pause after an eviction, in which the workers' metrics can show its effect.
const EVICTION_PAUSE: Seconds = 0.1;
/// With more tenants than this, the one that was served longest ago counts as never served.
const MAX_PROGRAMS: usize = 1 << 16;

/// Chooses which of the requests in the [`Queue`] is admitted next.
#[derive(Debug)]
pub(crate) struct FlowController {
    config: FlowControl,
    /// For each priority that is configured or has been seen, the tenant that was admitted last.
    last_served: BTreeMap<Reverse<i64>, Option<String>>,
    /// For each tenant, the tokens that it had been served at some time.
    service: LruCache<String, (f64, Seconds)>,
    /// Whether the pool is empty, and since when that has been so or not so.
    pool: (bool, Seconds),
    cycles_due: u64,
    cycle: u64,
    next_tick: Seconds,
    next_eviction: Seconds,
}

impl FlowController {
    pub(crate) fn new(config: FlowControl) -> Self {
        let last_served = config.bands.keys().chain(&[0]).map(|&priority| (Reverse(priority), None)).collect();
        let (service, never) = (LruCache::unbounded(), Seconds::NEG_INFINITY);
        Self {
            config,
            last_served,
            service,
            pool: (true, never),
            cycles_due: 0,
            cycle: 0,
            next_tick: never,
            next_eviction: never,
        }
    }

    /// Returns whether there was room in the queue.
    pub(crate) fn push(
        &mut self,
        now: Seconds,
        queue: &mut Queue,
        id: RequestId,
        request: Arc<RoutingRequest>,
    ) -> bool {
        let (band, key, total) = (self.band(request.priority), Reverse(request.priority), queue.sizes[ADMISSION]);
        let fits = |limits: Limits, (requests, bytes): (usize, u64)| {
            (requests as u64) < limits.requests && bytes + request.bytes <= limits.bytes
        };
        self.last_served.entry(key).or_default();
        let in_band = queue.bands[ADMISSION].get(&key).map_or((0, 0), |flows| (flows.arrivals.len(), flows.bytes));
        if !fits(self.config.limits, (total.requests, total.bytes)) || !fits(band.limits, in_band) {
            return false;
        }
        let due = match band.order {
            Order::Arrival => now,
            Order::Objective => now + request.first_token_target.unwrap_or(Seconds::INFINITY),
        };
        queue.push(id, Wait::Admission { request, since: now }, due, Charge::default());
        self.cycles_due += 1;
        true
    }

    /// Waiting requests' times to live start again when the pool empties or fills.
    pub(crate) fn set_pool_empty(&mut self, now: Seconds, empty: bool) {
        if self.pool.0 != empty {
            self.pool = (empty, now);
        }
    }

    /// A request that has waited too long.
    pub(crate) fn expired(&self, now: Seconds, queue: &Queue) -> Option<RequestId> {
        let (pool_is_empty, changed) = self.pool;
        queue.bands[ADMISSION].iter().find_map(|(&Reverse(priority), flows)| {
            let ttl = self.config.empty_pool_ttl.filter(|_| pool_is_empty).unwrap_or(self.band(priority).ttl);
            flows.arrivals.first().copied().filter(|&oldest| now >= since(queue, oldest).max(changed) + ttl)
        })
    }

    pub(crate) fn next_wake(&self, queue: &Queue) -> Option<Seconds> {
        (!queue.bands[ADMISSION].is_empty()).then_some(self.next_tick)
    }

    /// Starts a dispatch cycle, if one is due and anything waits.
    pub(crate) fn start_cycle(&mut self, now: Seconds, queue: &Queue) -> bool {
        if now >= self.next_tick {
            (self.next_tick, self.cycles_due) = (now + TICK, self.cycles_due.max(1));
        }
        let is_due = self.cycles_due > 0 && !queue.bands[ADMISSION].is_empty();
        self.cycles_due = if is_due { self.cycles_due - 1 } else { 0 };
        is_due
    }

    /// Takes out of the queue the request that is admitted in this cycle.
    pub(crate) fn dispatch(&mut self, now: Seconds, queue: &mut Queue, saturation: f64) -> Option<RequestId> {
        self.cycle += 1;
        let priorities: Vec<_> = self.last_served.keys().map(|priority| priority.0).collect();
        let (&key, flows) = queue.bands[ADMISSION].first_key_value()?;
        let mut ranks = 0..=priorities.iter().position(|&priority| priority == key.0)?;
        ranks.all(|rank| self.config.ceiling.is_open(saturation, &priorities, rank, self.cycle)).then_some(())?;
        let (_, id) = self.next(now, queue, key, flows)?;
        self.last_served.insert(key, Some(queue.remove(id, true)?.parts().1.tenant.clone()));
        Some(id)
    }

    /// If an eviction is due, the priority below which a running request may be evicted.
    pub(crate) fn evicts_below(&mut self, now: Seconds, queue: &Queue) -> Option<i64> {
        let (waiting, _) =
            queue.bands[ADMISSION].first_key_value().filter(|_| self.config.evicts && now >= self.next_eviction)?;
        self.next_eviction = now + EVICTION_PAUSE;
        Some(waiting.0)
    }

    /// Charges a tenant for a request that has ended.
    pub(crate) fn served(&mut self, now: Seconds, request: &RoutingRequest, tokens: f64) {
        if let Fairness::ProgramAware(policy) = self.band(request.priority).fairness {
            let service = self.service_of(policy, now, &request.tenant) + tokens;
            self.service.put(request.tenant.clone(), (service, now));
            if self.service.len() > MAX_PROGRAMS {
                self.service.pop_lru();
            }
        }
    }

    fn band(&self, priority: i64) -> Band {
        let default = if priority < 0 { self.config.default_negative_band } else { self.config.default_band };
        self.config.bands.get(&priority).copied().unwrap_or(default)
    }

    /// The head of the flow that the band's fairness policy serves next.
    fn next(&self, now: Seconds, queue: &Queue, key: Reverse<i64>, flows: &Flows) -> Option<Place> {
        let heads = flows.by_tenant.iter().filter_map(|(tenant, flow)| Some((tenant, *flow.waiting.keys().next()?)));
        match self.band(key.0).fairness {
            Fairness::GlobalStrict => heads.map(|(_, head)| head).min(),
            Fairness::RoundRobin => {
                let after = self.last_served[&key].as_ref().map_or(Unbounded, Excluded);
                let (_, flow) =
                    flows.by_tenant.range::<String, _>((after, Unbounded)).chain(&flows.by_tenant).next()?;
                flow.waiting.keys().next().copied()
            }
            Fairness::ProgramAware(policy) => {
                let facts = |(tenant, head): (&String, Place)| {
                    ([self.service_of(policy, now, tenant), now - since(queue, head.1)], head)
                };
                let heads: Vec<_> = heads.map(facts).collect();
                let ranges = [0, 1].map(|which| range(heads.iter().map(|(facts, _)| facts[which])));
                let score = |facts: &[f64; 2]| {
                    let [served, waited] = [0, 1].map(|which| position(facts[which], ranges[which]).unwrap_or(0.5));
                    policy.las_weight_service * (1.0 - served) + policy.las_weight_head_wait * waited
                };
                heads.iter().max_by(|a, b| score(&a.0).total_cmp(&score(&b.0)).then(b.1.cmp(&a.1))).map(|best| best.1)
            }
        }
    }

    fn service_of(&self, policy: ProgramAware, now: Seconds, tenant: &str) -> f64 {
        let decay =
            |age: Seconds| if policy.las_half_life_seconds > 0.0 { age / policy.las_half_life_seconds } else { 0.0 };
        self.service.peek(tenant).map_or(0.0, |&(tokens, then)| tokens * (-decay(now - then)).exp2())
    }
}

/// When a request began to wait for admission.
fn since(queue: &Queue, id: RequestId) -> Seconds {
    if let Wait::Admission { since, .. } = queue.waiting[&id].0 { since } else { Seconds::INFINITY }
}
