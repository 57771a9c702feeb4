//! Placement by the router's own policy, which may hold a request for each of its stages.

use super::Scheduler;
use crate::profiles::{Decision, JobId, Rejection};
use crate::{Ending, Placement, Refusal, RequestId, Role, Seconds, Verdict};

impl Scheduler {
    pub(super) fn ask_router(&mut self, now: Seconds, id: JobId, role: Role) {
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        let outside = |subset| self.ledger.pods.iter().filter(move |pod| !pod.is_in(Some(subset))).map(|pod| pod.id);
        let avoid: Vec<_> = entry.job.subset.iter().flat_map(outside).collect();
        let request = self.ledger.router.submit(now, entry.job.demand.clone(), role, &avoid);
        entry.held = Some(request);
        self.held.insert(request, id);
    }

    pub(super) fn hear_verdict(&mut self, now: Seconds, request: RequestId, verdict: Verdict) {
        let Some(id) = self.held.remove(&request) else { return };
        let Some(entry) = self.jobs.get_mut(&id) else { return };
        entry.held = None;
        let mut charge = |Placement { endpoint, prefix, .. }| self.ledger.charge(request, endpoint, prefix.uncached());
        match (entry.primary, verdict) {
            (_, Err(Refusal::QueueFull { .. })) => return self.reject(id, Rejection::QueueFull),
            (None, Err(_)) => return self.reject(id, Rejection::NoEndpoints),
            (None, Ok(placement)) => {
                (entry.primary, entry.prefix, entry.split) =
                    (Some(charge(placement)), placement.prefix, placement.split);
                let (prefix, _) = self.plan.blocks.publish(placement.prefix, entry.job.demand.tokens.is_some());
                if entry.job.only_if_cached && prefix.matched == 0 {
                    self.finish(now, id, Ending::Abandoned);
                    return self.reject(id, Rejection::NotCached);
                }
                if placement.split {
                    return self.ask_router(now, id, Role::Prefill);
                }
            }
            (Some(_), Ok(placement)) => entry.early.push(charge(placement)),
            (Some(decode), Err(_)) => {
                entry.split = false;
                self.ledger.router.unsplit(now, decode.flight);
            }
        }
        let prefill = entry.early.first().and_then(|leg| self.ledger.pod(leg.endpoint));
        // It may have left while the request waited for a prefill worker.
        let Some(decode) = entry.primary.and_then(|leg| self.ledger.pod(leg.endpoint)) else {
            let legs: Vec<_> = entry.primary.take().into_iter().chain(entry.early.drain(..)).collect();
            legs.into_iter().for_each(|leg| self.ledger.close(now, leg, Ending::Abandoned));
            return self.ask_router(now, id, Role::Decode);
        };
        let decision = Decision {
            destinations: vec![decode.address.clone()],
            prefill: prefill.map(|pod| pod.address.clone()),
            prefix: entry.prefix,
            ..Decision::default()
        };
        self.decide(id, decision, &[decode.id]);
    }
}
