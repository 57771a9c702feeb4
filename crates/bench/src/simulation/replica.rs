//! One replica of the router: a production scheduler, and the requests that it has yet to place.

use hashbrown::HashMap;
use kvloom_route::{CacheSize, EndpointId, Outcome, Pod, Readings, RequestId, Role, Scheduler, Seconds};

use super::Fleet;
use super::agenda::Slot;
use super::worker::BLOCK_TOKENS;

pub(super) struct Replica {
    pub scheduler: Scheduler,
    pub alarm: Option<Slot>,
    /// The flights that wait for a decision.
    pub asking: HashMap<RequestId, usize>,
    /// The endpoint of each worker.
    endpoints: Vec<EndpointId>,
}

impl Replica {
    pub(super) fn new(fleet: &Fleet, number: usize, seed: u64, shares: bool) -> Self {
        let Fleet { workers, prefill_workers, ranks, speeds, .. } = *fleet;
        let mut scheduler = Scheduler::new(fleet.scheduler.clone(), seed.wrapping_add(number as u64));
        if shares {
            scheduler.share();
        }
        let add = |number| {
            let (name, role) =
                (format!("worker-{number}"), if number < workers * ranks { Role::Decode } else { Role::Prefill });
            let id = scheduler.add(Pod::new(name.clone(), name, role.labels()));
            scheduler.set_cache_size(id, CacheSize::new(speeds.cache_tokens, BLOCK_TOKENS));
            speeds.transfers.announce(&mut scheduler, id);
            scheduler.set_up(0.0, id, true);
            id
        };
        let endpoints = (0..(workers + prefill_workers) * ranks).map(add).collect();
        Self { scheduler, alarm: None, asking: HashMap::new(), endpoints }
    }

    /// Takes in each worker's metrics.
    pub(super) fn read(&mut self, now: Seconds, readings: impl Iterator<Item = Readings>) {
        for (&id, readings) in self.endpoints.iter().zip(readings) {
            let pod = self.scheduler.pod_mut(id).expect("no worker leaves");
            (pod.readings, pod.read_at) = (readings, now);
        }
    }

    /// The next flight to have been placed or rejected.
    pub(super) fn poll(&mut self, now: Seconds) -> Option<(usize, Outcome)> {
        let (request, outcome) = self.scheduler.poll(now)?;
        Some((self.asking.remove(&request).expect("no request is sheddable, so each has one outcome"), outcome))
    }
}
