//! The one scheduler. A request is submitted, admitted, placed leg by leg, answered and finished.
//!
//! `endpoints` keeps the workers, `admission` decides when a request may be placed, `by_policy` and `by_profiles` are
//! the two selectors, and `legs` keeps the accounts of what has been placed. `handover` moves caches between
//! workers that come and go. `replicas` shares all of it with other schedulers.

mod admission;
mod by_policy;
mod by_profiles;
mod demand;
mod endpoints;
pub(crate) mod handover;
mod legs;
pub(crate) mod replicas;
mod stored;

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use hashbrown::HashMap;

use self::handover::Moved;
use self::replicas::Replicas;
use crate::affinity::responses::Holders;
use crate::cost::balancer::Balancer;
use crate::endpoint::InFlight;
use crate::endpoint::blame::Blame;
use crate::profiles::rollout::Shares;
use crate::queue::Queue;
use crate::queue::flow_control::FlowController;
use crate::scaling::meter::Meter;
use crate::{
    Decision, Ending, EndpointId, Explanation, Outcome, QueueSize, Rejection, RequestId, Role, RoutingRequest,
    SchedulerConfig, Seconds,
};

/// After any call that changes it, and at [`Self::next_wake`], a driver calls [`Self::poll`] until that has nothing
/// more to say. Every request that was submitted and not rejected must be finished. Unknown ids are ignored.
#[derive(Debug)]
pub struct Scheduler {
    config: SchedulerConfig,
    balancer: Balancer,
    queue: Queue,
    flow_control: Option<FlowController>,
    /// The requests of the burst that is gathering, and when they are placed.
    burst: (Vec<RequestId>, Seconds),
    requests: HashMap<RequestId, Entry>,
    legs: HashMap<RequestId, InFlight>,
    blame: Blame,
    /// The traffic of each [`Role`].
    meters: [Meter; 3],
    replicas: Replicas,
    responses: Holders,
    moved: Moved,
    /// The shares of the revisions in a rollout.
    revisions: Shares,
    outcomes: VecDeque<(RequestId, Outcome)>,
    rng: Rng,
    endpoints_added: usize,
    ids_issued: u64,
}

/// A request from its submission to its end.
#[derive(Debug)]
struct Entry {
    request: Arc<RoutingRequest>,
    arrived: Seconds,
    /// The endpoints that must not get it, in order of id.
    avoid: Vec<EndpointId>,
    /// Its legs so far, from the moment that its decode leg is placed.
    decision: Option<Decision>,
    /// The id under which it, or its next leg, may be waiting in the queue.
    queued_as: RequestId,
    /// Whether its encode legs have yet to be placed.
    needs_encoders: bool,
}

impl Scheduler {
    /// `seed` drives the random choices of profiles and admitters. Policies make none.
    pub fn new(config: SchedulerConfig, seed: u64) -> Self {
        Self {
            balancer: Balancer::new(config.policy),
            queue: Queue::default(),
            flow_control: config.flow_control.clone().map(FlowController::new),
            config,
            burst: (Vec::new(), 0.0),
            requests: HashMap::new(),
            legs: HashMap::new(),
            blame: Blame::default(),
            meters: Default::default(),
            replicas: Replicas::default(),
            responses: Holders::default(),
            moved: Moved::default(),
            revisions: Shares::new(),
            outcomes: VecDeque::new(),
            rng: Rng::with_seed(seed),
            endpoints_added: 0,
            ids_issued: 0,
        }
    }

    /// Asks for endpoints for all of a request's legs, none of which is among `avoid`.
    pub fn submit(&mut self, now: Seconds, request: Arc<RoutingRequest>, avoid: &[EndpointId]) -> RequestId {
        self.follow_moves(now, &request.prompt);
        let (id, avoid, needs_encoders) = (self.new_id(), self.to_avoid(&request, avoid), !request.media.is_empty());
        let entry =
            Entry { request: request.clone(), arrived: now, avoid, decision: None, queued_as: id, needs_encoders };
        self.requests.insert(id, entry);
        self.admit(now, id, request);
        id
    }

    /// The next request to have been decided or rejected. One that was decided may come again, as evicted.
    pub fn poll(&mut self, now: Seconds) -> Option<(RequestId, Outcome)> {
        while self.outcomes.is_empty() && (self.step_held_legs(now) || self.step_admission(now)) {}
        self.outcomes.pop_front()
    }

    /// When the passing of time alone may release a waiting request.
    pub fn next_wake(&self, now: Seconds) -> Option<Seconds> {
        let burst = (!self.burst.0.is_empty()).then_some(self.burst.1);
        let admission = self.flow_control.as_ref().and_then(|control| control.next_wake(&self.queue));
        let room = self.queue.holds_legs().then(|| self.balancer.endpoints.next_change(now)).flatten();
        [burst, admission, room].into_iter().flatten().min_by(Seconds::total_cmp)
    }

    /// Places a request's prefill or encode legs again, away from `failed`. [`Self::poll`] gives the new decision,
    /// which lacks such legs if no other endpoint can take them. Returns whether the request still lasts.
    pub fn retry(&mut self, now: Seconds, id: RequestId, role: Role, failed: &[EndpointId]) -> bool {
        self.drop_legs(now, id, role);
        let Some(entry) = self.requests.get_mut(&id) else { return false };
        entry.avoid.extend(failed);
        entry.avoid.sort_unstable();
        entry.needs_encoders = role == Role::Encode && !entry.request.media.is_empty();
        if self.config.runs_profiles() {
            self.rerun_profile(now, id, role)
        } else {
            self.place_next_leg(now, id)
        }
        true
    }

    /// Where a request's decode and prefill legs would go if nothing were waiting. Changes nothing.
    pub fn explain(&self, now: Seconds, request: Arc<RoutingRequest>) -> Result<[Explanation; 2], Rejection> {
        if self.config.runs_profiles() {
            self.explain_profiles(now, &request)
        } else {
            self.explain_policy(now, request)
        }
    }

    /// The requests that wait in this replica.
    pub fn queue_size(&self) -> QueueSize {
        let size = self.queue.size();
        QueueSize { requests: size.requests - self.peers_queued(), ..size }
    }

    /// Hands an admitted request to the selector. `burst` is the endpoint that its burst was given.
    fn select(&mut self, now: Seconds, id: RequestId, burst: Option<EndpointId>) {
        if self.config.runs_profiles() {
            return self.run_profiles(now, id, burst);
        }
        match self.run_admitters(now, id) {
            Ok(()) => self.place_next_leg(now, id),
            Err(rejection) => self.reject(now, id, rejection),
        }
    }

    /// Tells the driver where all the legs of a request run.
    fn decide(&mut self, now: Seconds, id: RequestId) {
        self.start_prefill(now, id);
        let Some(decision) = self.requests.get_mut(&id).and_then(|entry| entry.decision.as_mut()) else { return };
        // A source may leave while the request waits for a later leg, or tries one again.
        decision.source.take_if(|&mut source| self.balancer.endpoints.find(source).is_none());
        self.outcomes.push_back((id, Ok(decision.clone())));
    }

    fn reject(&mut self, now: Seconds, id: RequestId, rejection: Rejection) {
        if !self.is_peers(id) {
            self.finish(now, id, Ending::Abandoned);
            self.outcomes.push_back((id, Err(rejection)));
        }
    }

    fn new_id(&mut self) -> RequestId {
        self.ids_issued += 1;
        RequestId(self.ids_issued)
    }
}
