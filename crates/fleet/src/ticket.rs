//! A request's place in the router's accounts, which is given back however the request ends.

use std::sync::Arc;

use kvloom_net::upstream::SendError;
use kvloom_route::{Ending, Placement, RequestId, Role, Router, Seconds, Tokens};

use crate::fleet::{Fleet, Member};
use crate::journal::Visit;

/// A request that the router knows of, held or placed.
#[derive(Debug)]
pub struct Claim {
    fleet: Arc<Fleet>,
    id: RequestId,
    submitted: Seconds,
    ending: Ending,
    /// Present if it goes into the journal.
    visit: Option<Visit>,
}

impl Claim {
    pub fn new(fleet: Arc<Fleet>, id: RequestId, submitted: Seconds) -> Self {
        Self { fleet, id, submitted, ending: Ending::Abandoned, visit: None }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let finish = |router: &mut Router, now| (now, router.finish(now, self.id, self.ending));
        let (now, miss) = self.fleet.withdraw(self.id, finish);
        miss.inspect(|&miss| self.fleet.metrics.missed(miss));
        if let Some(visit) = self.visit.take() {
            self.fleet.journal.record(now, Visit { miss: miss.unwrap_or(visit.miss), ..visit }, self.ending);
        }
    }
}

/// Counts a request against its worker until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Ticket {
    claim: Claim,
    pub placement: Placement,
    pub member: Arc<Member>,
}

impl Ticket {
    pub fn new(claim: Claim, placement: Placement, member: Arc<Member>) -> Self {
        claim.fleet.metrics.queue_time.observe(claim.fleet.now() - claim.submitted);
        member.counters.placed(placement.prefix);
        Self { claim, placement, member }
    }

    /// The request will be entered in the journal when it ends.
    pub fn begin_visit(&mut self, tenant: u64) {
        let Placement { prefix, miss, .. } = self.placement;
        self.claim.visit = Some(Visit {
            tenant,
            arrived: self.claim.submitted,
            first_token: None,
            worker: self.member.name().into(),
            prefill_worker: None,
            prompt: prefix.total,
            cached: prefix.matched,
            repaired: 0,
            miss,
        });
    }

    pub fn prefilled_by(&mut self, member: &Member, Placement { prefix, miss, .. }: Placement) {
        if let Some(visit) = &mut self.claim.visit {
            (visit.prefill_worker, visit.cached, visit.miss) = (Some(member.name().into()), prefix.matched, miss);
        }
    }

    pub fn repaired(&mut self, tokens: Tokens) {
        self.claim.visit.iter_mut().for_each(|visit| visit.repaired = tokens);
    }

    pub fn first_token(&mut self) {
        let Claim { fleet, id, submitted, visit, .. } = &mut self.claim;
        let now = fleet.update(|router, now| {
            router.first_token(now, *id);
            now
        });
        visit.iter_mut().for_each(|visit| visit.first_token = Some(now));
        if self.member.role == Role::Decode {
            fleet.metrics.first_token_time.observe(now - *submitted);
        }
    }

    /// The worker will compute the prompt itself after all.
    pub fn unsplit(&self) {
        self.claim.fleet.update(|router, now| router.unsplit(now, self.claim.id));
    }

    pub fn not_answered(&mut self, error: &SendError) {
        if !matches!(error, SendError::Exhausted(_)) {
            self.set_ending(Ending::Failed);
        }
        if let SendError::Unreachable(cause) = error {
            self.claim.fleet.mark_down(&self.member, cause);
        }
    }

    /// What the router will be told when the ticket is dropped. Until this is called, the request was abandoned.
    pub fn set_ending(&mut self, ending: Ending) {
        if ending == Ending::Failed {
            self.member.counters.failures.inc();
        }
        self.claim.ending = ending;
    }
}
