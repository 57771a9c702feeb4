//! The selector that follows a policy. It places the decode leg, then the prefill leg, then the encode legs, and
//! holds each in the queue until its best endpoint has room.

use std::sync::Arc;

use super::Scheduler;
use crate::cost::balancer::{Choice, HeldWork, PendingLeg};
use crate::queue::Wait;
use crate::queue::order::{self, Held, Turn};
use crate::{Ending, Explanation, PolicyConfig, Prompt, Rejection, RequestId, Role, RoutingRequest, Seconds};

/// What becomes of a held leg that has been priced again.
enum Step {
    Release(RequestId, Choice),
    /// It was warm, and has been evicted while it waited.
    Requeue(RequestId, Choice),
}

impl Scheduler {
    /// Looks for an endpoint for the first leg that a request still lacks. If it lacks none, the request is decided.
    pub(super) fn place_next_leg(&mut self, now: Seconds, id: RequestId) {
        let Some(entry) = self.requests.get_mut(&id) else { return };
        let has_left = |endpoint| self.balancer.endpoints.find(endpoint).is_none();
        let (role, request) = match &entry.decision {
            None => (Role::Decode, entry.request.clone()),
            // An endpoint may leave while the request waits for a later leg.
            Some(legs) if legs.early_legs().chain([&legs.decode]).any(|leg| has_left(leg.endpoint)) => {
                let legs = entry.decision.take();
                entry.needs_encoders = !entry.request.media.is_empty();
                legs.iter().for_each(|legs| _ = self.close_legs(now, legs, Ending::Abandoned));
                return self.place_next_leg(now, id);
            }
            Some(legs) if legs.prefill.is_none() && self.legs[&id].split => (Role::Prefill, entry.request.clone()),
            Some(_) if entry.needs_encoders => (Role::Encode, media_request(&entry.request, &entry.request.media[0])),
            Some(legs) => {
                let source = legs.prefill.unwrap_or(legs.decode).source;
                entry.decision.iter_mut().for_each(|legs| legs.source = source);
                return self.decide(now, id);
            }
        };
        let leg = PendingLeg::new(request, role, &entry.avoid);
        let leg_id = if role == Role::Decode { id } else { self.new_id() };
        self.balancer.endpoints.expire(now);
        match self.balancer.choose_on_arrival(now, &leg) {
            Err(rejection) => self.refuse_leg(now, id, role, rejection),
            Ok(choice) if self.starts_at_once(now, &leg, &choice) => self.start_leg(now, leg_id, id, &leg, &choice),
            Ok(choice) => {
                let head_start = order::head_start(&choice, self.queue_time(), &self.balancer.reuse);
                self.share_held(leg_id, &leg, choice.winner().id, head_start);
                self.queue.hold(now, head_start, leg_id, id, leg, &choice);
                self.queue.follow(&self.balancer.reuse);
                self.requests.entry(id).and_modify(|entry| entry.queued_as = leg_id);
            }
        }
    }

    /// Releases, requeues or sheds one held leg. Returns whether there was one.
    pub(super) fn step_held_legs(&mut self, now: Seconds) -> bool {
        if !self.queue.holds_legs() {
            return false;
        }
        self.balancer.endpoints.expire(now);
        let mut next = match self.next_step(now) {
            Some(Step::Release(id, choice)) => Some((id, choice)),
            Some(Step::Requeue(id, choice)) => {
                if let Some(Wait::Endpoint { leg, parent, since, .. }) = self.queue.remove(id, false) {
                    self.queue.hold(since, 0.0, id, parent, leg, &choice);
                }
                return true;
            }
            None => self.next_overtaker(now),
        };
        if let Some((id, choice)) = next.take_if(|(id, _)| self.is_peers(*id))
            && self.leave_room(now, id, choice.winner().id)
        {
            return true;
        }
        if let Some((id, choice)) = next
            && let Some(Wait::Endpoint { leg, parent, .. }) = self.queue.remove(id, true)
        {
            self.start_leg(now, id, parent, &leg, &choice);
        } else if let Some((id, retry_after)) = self.excess()
            && let Some(Wait::Endpoint { parent, .. }) = self.queue.remove(id, false)
        {
            self.reject(now, parent, Rejection::QueueFull { retry_after });
        } else {
            return false;
        }
        true
    }

    /// Refuses the held legs that no endpoint is left for.
    pub(super) fn refuse_stranded(&mut self, now: Seconds) {
        let stranded =
            |Held { id, parent, leg, .. }| Some((id, parent, leg.role, self.balancer.eligible(now, leg).err()?));
        for (id, parent, role, rejection) in self.queue.legs().filter_map(stranded).collect::<Vec<_>>() {
            self.queue.remove(id, false);
            self.refuse_leg(now, parent, role, rejection);
        }
    }

    pub(super) fn explain_policy(
        &self,
        now: Seconds,
        request: Arc<RoutingRequest>,
    ) -> Result<[Explanation; 2], Rejection> {
        let choose =
            |role| self.balancer.choose_of_all(now, &PendingLeg::new(request.clone(), role, &[]), &HeldWork::new());
        let decode = choose(Role::Decode)?;
        let is_split = decode.split;
        Ok([(Some(decode), true), (choose(Role::Prefill).ok(), is_split)].map(|(choice, is_used)| Explanation {
            quotes: choice.as_ref().map(|choice| self.balancer.quotes(choice)).unwrap_or_default(),
            choice: choice.filter(|_| is_used).map(|choice| choice.placement(RequestId(0))),
        }))
    }

    /// The first held leg whose best endpoint has room. Those before it count as queued at theirs, so a request
    /// turns to an idle endpoint once the line for a busy one is too long. A crowded endpoint takes no cold leg, and
    /// then none that comes after one either, or priorities and tenants' turns would not hold.
    fn next_step(&self, now: Seconds) -> Option<Step> {
        let endpoints = &self.balancer.endpoints;
        let has_room =
            Role::ALL.map(|role| self.queue.awaits(role) && endpoints.with_room(now, role, 0).next().is_some());
        if !has_room.contains(&true) {
            return None;
        }
        let is_crowded = |id| endpoints.find(id).is_some_and(|endpoint| self.balancer.is_crowded(endpoint));
        let takes_cold = Role::ALL
            .map(|role| has_room[role as usize] && endpoints.with_room(now, role, 0).any(|one| !is_crowded(one.id)));
        let (mut held, mut passed_cold) = (HeldWork::new(), [false; 3]);
        for Held { id, leg, turn, .. } in self.queue.legs().filter(|held| has_room[held.leg.role as usize]) {
            let role = leg.role as usize;
            let is_after_cold = passed_cold[role];
            passed_cold[role] |= turn == Turn::Cold;
            if passed_cold[role] && !takes_cold[role] {
                continue;
            }
            let is_kept_out = |choice: &Choice| match turn {
                Turn::Overdue => false,
                Turn::Warm | Turn::Cold => choice.winner().is_barred || is_after_cold && is_crowded(choice.winner().id),
            };
            let tentative = match leg.tentative.get() {
                Some(last) if now < last.stands_until && endpoints.is_fed(now, last.endpoint) => last,
                _ if !self.balancer.has_room_for(now, leg) => continue,
                _ => match self.balancer.choose(now, leg, &held).ok()? {
                    choice if turn == Turn::Warm && !choice.is_warm() => return Some(Step::Requeue(id, choice)),
                    choice if self.is_passed_over(id, choice.winner().id) => continue,
                    choice if self.has_room(now, &choice) && !is_kept_out(&choice) => {
                        return Some(Step::Release(id, choice));
                    }
                    choice => choice.tentative(now),
                },
            };
            leg.tentative.set(Some(tentative));
            *held.entry(tentative.endpoint).or_default() += tentative.work;
        }
        None
    }

    /// The head of the queue, if it may overtake the backlog of its best endpoint.
    fn next_overtaker(&self, now: Seconds) -> Option<(RequestId, Choice)> {
        self.balancer.endpoints.iter().find(|endpoint| endpoint.interleaves)?;
        let Held { id, leg, .. } = self.queue.legs().next()?;
        let choice = self.balancer.choose(now, leg, &HeldWork::new()).ok()?;
        self.overtakes(leg, &choice).then_some((id, choice))
    }

    /// The leg to shed, and how long the held prefill would take the fleet. One prompt alone may be of any length.
    fn excess(&self) -> Option<(RequestId, Seconds)> {
        let PolicyConfig { queue_limit: mut limit, max_queue_time, .. } = self.config.policy;
        let queue_time = self.queue_time();
        if max_queue_time.is_some_and(|most| queue_time > most) {
            limit.requests = limit.requests.min(1);
        }
        Some((self.queue.excess(limit)?, queue_time))
    }

    /// How long the held prefill will take the fleet.
    fn queue_time(&self) -> Seconds {
        self.queue.work() / self.balancer.endpoints.len() as f64
    }

    fn starts_at_once(&self, now: Seconds, leg: &PendingLeg, choice: &Choice) -> bool {
        !self.queue.holds_legs() && self.has_room(now, choice) && !choice.winner().is_barred
            || self.overtakes(leg, choice)
    }

    fn has_room(&self, now: Seconds, choice: &Choice) -> bool {
        self.balancer.endpoints.has_room(now, choice.winner().id)
    }

    /// Whether the chosen endpoint has a slot, and would run the leg ahead of the prefill that it has.
    fn overtakes(&self, leg: &PendingLeg, choice: &Choice) -> bool {
        self.balancer.endpoints.find(choice.winner().id).is_some_and(|endpoint| {
            let is_able = endpoint.interleaves && endpoint.has_slot(self.config.policy.max_in_flight);
            is_able
                && !choice.winner().is_barred
                && endpoint.backlog.requests() > 0
                && endpoint.backlog.yields_to(leg.request.priority, choice.prefix().work())
        })
    }

    /// Acts on the choice for a leg of the request `parent`, and goes on to its next leg.
    fn start_leg(&mut self, now: Seconds, id: RequestId, parent: RequestId, leg: &PendingLeg, choice: &Choice) {
        if leg.role == Role::Decode && self.lacks_required_cache(&leg.request, choice.winner().prefix) {
            return self.reject(now, parent, Rejection::NotCached);
        }
        self.commit(now, id, parent, leg, choice);
        if leg.role == Role::Encode {
            // The request's other items are not held, or it could wait for a slot that its own first item has.
            let request = self.requests[&parent].request.clone();
            for item in &request.media[1..] {
                let (id, leg) =
                    (self.new_id(), PendingLeg::new(media_request(&request, item), Role::Encode, &leg.avoid));
                if let Ok(choice) = self.balancer.choose(now, &leg, &HeldWork::new()) {
                    self.commit(now, id, parent, &leg, &choice);
                }
            }
        }
        self.place_next_leg(now, parent);
    }

    fn commit(&mut self, now: Seconds, id: RequestId, parent: RequestId, leg: &PendingLeg, choice: &Choice) {
        self.balancer.commit(id, leg, choice);
        let charge = self.balancer.charge(leg, choice);
        let flight = self.open_leg(now, parent, leg.role, leg.request.clone(), choice.placement(id));
        (flight.split, flight.charge) = (choice.split, charge);
    }

    /// A request that finds no decode endpoint is rejected. Its other stages fall to the next worker.
    fn refuse_leg(&mut self, now: Seconds, id: RequestId, role: Role, rejection: Rejection) {
        match role {
            Role::Decode => return self.reject(now, id, rejection),
            Role::Prefill => _ = self.legs.entry(id).and_modify(|decode| decode.split = false),
            Role::Encode => _ = self.requests.entry(id).and_modify(|entry| entry.needs_encoders = false),
        }
        self.place_next_leg(now, id);
    }
}

/// One image of a request as a request of its own, so that it returns to the encoder that holds it.
fn media_request(whole: &RoutingRequest, item: &Prompt) -> Arc<RoutingRequest> {
    Arc::new(RoutingRequest {
        prompt: item.clone(),
        model: whole.model.clone(),
        subset: whole.subset.clone(),
        priority: whole.priority,
        tenant: whole.tenant.clone(),
        bytes: whole.bytes,
        ..RoutingRequest::default()
    })
}
