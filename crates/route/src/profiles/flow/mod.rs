//! llm-d's flow control: requests wait by priority and fairness id while the pool is saturated.

mod policy;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use lru::LruCache;

pub use self::policy::{Band, Ceiling, Fairness, FlowControl, Holdback, Limits, Order, ProgramAware};
use super::round::{position, range};
use super::{Job, JobId};
use crate::Seconds;

/// Each arrival lets one request go, and so does each tick, which paces a long queue while metrics catch up.
const TICK: Seconds = 0.001;
/// Beyond this, the flow that was served longest ago counts as never served.
const MAX_PROGRAMS: usize = 1 << 16;

/// A request's place in its flow, in microseconds.
type Place = (u64, JobId);

#[derive(Debug)]
struct Waiting {
    flow: String,
    place: Place,
    since: Seconds,
    bytes: u64,
}

/// Invariant: no flow is empty.
#[derive(Debug)]
struct Queues {
    band: Band,
    /// In order of arrival, and so of expiry.
    waiting: BTreeMap<JobId, Waiting>,
    flows: BTreeMap<String, BTreeSet<Place>>,
    bytes: u64,
    last_served: String,
}

#[derive(Debug)]
pub(super) struct Flows {
    config: FlowControl,
    bands: BTreeMap<i32, Queues>,
    /// For each flow, the tokens that it had been served at some time.
    service: LruCache<String, (f64, Seconds)>,
    /// Whether the pool is empty, and since when that has been so or not so.
    pool: (bool, Seconds),
    cycles_due: u64,
    cycle: u64,
    next_tick: Seconds,
}

impl Flows {
    pub(super) fn new(config: FlowControl) -> Self {
        let listed = config.bands.iter().map(|(&priority, &band)| (priority, Queues::new(band)));
        let bands = [(0, Queues::new(config.default_band))].into_iter().chain(listed).collect();
        let (service, never) = (LruCache::unbounded(), Seconds::NEG_INFINITY);
        Self { config, bands, service, pool: (true, never), cycles_due: 0, cycle: 0, next_tick: never }
    }

    /// Returns whether there was room.
    pub(super) fn push(&mut self, now: Seconds, id: JobId, job: &Job) -> bool {
        let bytes = job.demand.bytes;
        let fits =
            |limits: Limits, (requests, held): (u64, u64)| requests < limits.requests && held + bytes <= limits.bytes;
        let total = self.bands.values().map(Queues::size).fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
        let default = if job.priority < 0 { self.config.default_negative_band } else { self.config.default_band };
        let queues = self.bands.entry(job.priority).or_insert_with(|| Queues::new(default));
        if !fits(self.config.limits, total) || !fits(queues.band.limits, queues.size()) {
            return false;
        }
        let due = match queues.band.order {
            Order::Arrival => now,
            Order::Objective => now + job.first_token_target.unwrap_or(Seconds::INFINITY),
        };
        let place = ((due * 1e6) as u64, id);
        queues.flows.entry(job.flow.clone()).or_default().insert(place);
        queues.waiting.insert(id, Waiting { flow: job.flow.clone(), place, since: now, bytes });
        queues.bytes += bytes;
        self.cycles_due += 1;
        true
    }

    pub(super) fn remove(&mut self, id: JobId, priority: i32) {
        self.bands.get_mut(&priority).and_then(|queues| queues.remove(id));
    }

    /// Times to live start again when that changes.
    pub(super) fn set_pool_empty(&mut self, now: Seconds, empty: bool) {
        if self.pool.0 != empty {
            self.pool = (empty, now);
        }
    }

    /// Removes a request that has waited too long.
    pub(super) fn expired(&mut self, now: Seconds) -> Option<JobId> {
        let (pool_is_empty, changed) = self.pool;
        self.bands.values_mut().find_map(|queues| {
            let ttl = self.config.empty_pool_ttl.filter(|_| pool_is_empty).unwrap_or(queues.band.ttl);
            let (&id, oldest) = queues.waiting.first_key_value()?;
            (now >= oldest.since.max(changed) + ttl).then(|| queues.remove(id))?.map(|_| id)
        })
    }

    /// The highest priority that waits.
    pub(super) fn first_priority(&self) -> Option<i32> {
        self.bands.iter().rfind(|(_, queues)| !queues.waiting.is_empty()).map(|(&priority, _)| priority)
    }

    pub(super) fn next_wake(&self) -> Option<Seconds> {
        self.first_priority().map(|_| self.next_tick)
    }

    /// Starts a cycle, if one is due and anything waits.
    pub(super) fn start_cycle(&mut self, now: Seconds) -> bool {
        if now >= self.next_tick {
            (self.next_tick, self.cycles_due) = (now + TICK, self.cycles_due.max(1));
        }
        let is_due = self.cycles_due > 0 && self.first_priority().is_some();
        self.cycles_due = if is_due { self.cycles_due - 1 } else { 0 };
        is_due
    }

    /// Removes the request that goes in this cycle.
    pub(super) fn dispatch(&mut self, now: Seconds, saturation: f64) -> Option<JobId> {
        self.cycle += 1;
        let priorities: Vec<_> = self.bands.keys().rev().copied().collect();
        let is_open = |rank| self.config.ceiling.is_open(saturation, &priorities, rank, self.cycle);
        let mut open = self.bands.values_mut().rev().enumerate().take_while(|&(rank, _)| is_open(rank));
        let (_, queues) = open.find(|(_, queues)| !queues.waiting.is_empty())?;
        let id = queues.next(now, &self.service)?;
        queues.last_served = queues.remove(id)?.flow;
        Some(id)
    }

    /// Charges a flow for a request that has ended.
    pub(super) fn served(&mut self, now: Seconds, job: &Job, tokens: f64) {
        if let Some(Fairness::ProgramAware(policy)) = self.bands.get(&job.priority).map(|queues| queues.band.fairness) {
            let service = service_of(&self.service, policy, now, &job.flow) + tokens;
            self.service.put(job.flow.clone(), (service, now));
            if self.service.len() > MAX_PROGRAMS {
                self.service.pop_lru();
            }
        }
    }
}

fn service_of(service: &LruCache<String, (f64, Seconds)>, policy: ProgramAware, now: Seconds, flow: &str) -> f64 {
    let decay =
        |age: Seconds| if policy.las_half_life_seconds > 0.0 { age / policy.las_half_life_seconds } else { 0.0 };
    service.peek(flow).map_or(0.0, |&(tokens, then)| tokens * (-decay(now - then)).exp2())
}

impl Queues {
    fn new(band: Band) -> Self {
        Self { band, waiting: BTreeMap::new(), flows: BTreeMap::new(), bytes: 0, last_served: String::new() }
    }

    /// In requests and in bytes.
    fn size(&self) -> (u64, u64) {
        (self.waiting.len() as u64, self.bytes)
    }

    fn remove(&mut self, id: JobId) -> Option<Waiting> {
        let waiting = self.waiting.remove(&id)?;
        self.bytes -= waiting.bytes;
        let flow = self.flows.get_mut(&waiting.flow)?;
        flow.remove(&waiting.place);
        if flow.is_empty() {
            self.flows.remove(&waiting.flow);
        }
        Some(waiting)
    }

    fn next(&self, now: Seconds, service: &LruCache<String, (f64, Seconds)>) -> Option<JobId> {
        let heads = self.flows.iter().filter_map(|(name, flow)| Some((name, *flow.first()?)));
        let (_, id) = match self.band.fairness {
            Fairness::GlobalStrict => heads.map(|(_, head)| head).min()?,
            Fairness::RoundRobin => {
                let later = self.flows.range::<String, _>((Excluded(&self.last_served), Unbounded));
                *later.chain(&self.flows).next()?.1.first()?
            }
            Fairness::ProgramAware(policy) => {
                let facts = |(name, head): (&String, Place)| {
                    ([service_of(service, policy, now, name), now - self.waiting[&head.1].since], head)
                };
                let heads: Vec<_> = heads.map(facts).collect();
                let ranges = [0, 1].map(|which| range(heads.iter().map(|(facts, _)| facts[which])));
                let score = |facts: &[f64; 2]| {
                    let [served, waited] = [0, 1].map(|which| position(facts[which], ranges[which]).unwrap_or(0.5));
                    policy.las_weight_service * (1.0 - served) + policy.las_weight_head_wait * waited
                };
                heads.iter().max_by(|a, b| score(&a.0).total_cmp(&score(&b.0)).then(b.1.cmp(&a.1)))?.1
            }
        };
        Some(id)
    }
}
