//! One replica of the router: a production scheduler, and the requests that it has yet to place.

use hashbrown::HashMap;
use kvloom_route::{CacheSize, EndpointId, Outcome, Pod, Readings, RequestId, Role, Scheduler, Seconds, Tokens};

use super::Fleet;
use super::agenda::Slot;
use super::worker::BLOCK_TOKENS;

pub(super) struct Replica {
    pub scheduler: Scheduler,
    pub alarm: Option<Slot>,
    /// The flights that wait for a decision.
    pub asking: HashMap<RequestId, usize>,
    /// The endpoint of each worker, also of those that have left.
    endpoints: Vec<EndpointId>,
}

impl Replica {
    pub(super) fn new(fleet: &Fleet, number: usize, seed: u64, shares: bool) -> Self {
        let Fleet { workers, prefill_workers, ranks, .. } = *fleet;
        let mut scheduler = Scheduler::new(fleet.scheduler.clone(), seed.wrapping_add(number as u64));
        if shares {
            scheduler.share();
        }
        let mut replica = Self { scheduler, alarm: None, asking: HashMap::new(), endpoints: Vec::new() };
        for (role, count) in [(Role::Decode, workers), (Role::Prefill, prefill_workers)] {
            (0..count * ranks).for_each(|_| replica.add(0.0, fleet, role));
        }
        replica
    }

    /// Adds the next worker, or the next rank of one.
    pub(super) fn add(&mut self, now: Seconds, Fleet { speeds, .. }: &Fleet, role: Role) {
        let (name, scheduler) = (format!("worker-{}", self.endpoints.len()), &mut self.scheduler);
        let id = scheduler.add(Pod::new(name.clone(), name, role.labels()));
        scheduler.set_cache_size(id, CacheSize::new(speeds.cache_tokens, BLOCK_TOKENS));
        speeds.transfers.announce(scheduler, id);
        scheduler.set_up(now, id, true);
        self.endpoints.push(id);
    }

    pub(super) fn drain(&mut self, now: Seconds, worker: usize) {
        self.scheduler.set_draining(now, self.endpoints[worker], true);
    }

    pub(super) fn remove(&mut self, now: Seconds, worker: usize) {
        self.scheduler.remove(now, self.endpoints[worker]);
    }

    pub(super) fn has_load(&self, now: Seconds, worker: usize) -> bool {
        self.scheduler.status(now, self.endpoints[worker]).is_some_and(|status| status.load.requests > 0)
    }

    pub(super) fn cache_worth(&self, now: Seconds, worker: usize) -> Tokens {
        self.scheduler.cache_worth(now, self.endpoints[worker])
    }

    /// Takes in each worker's metrics.
    pub(super) fn read(&mut self, now: Seconds, readings: impl Iterator<Item = Readings>) {
        for (&id, readings) in self.endpoints.iter().zip(readings) {
            if let Some(pod) = self.scheduler.pod_mut(id) {
                (pod.readings, pod.read_at) = (readings, now);
            }
        }
    }

    /// The next flight to have been placed or rejected.
    pub(super) fn poll(&mut self, now: Seconds) -> Option<(usize, Outcome)> {
        let (request, outcome) = self.scheduler.poll(now)?;
        Some((self.asking.remove(&request).expect("no request is sheddable, so each has one outcome"), outcome))
    }
}
