//! The accounts of the legs that have been placed, from their start to their end.

use std::sync::Arc;

use super::Scheduler;
use crate::endpoint::{Endpoint, InFlight};
use crate::index::recency::Fork;
use crate::{Decision, Ending, Miss, Placement, Pod, PrefixMatch, RequestId, Role, RoutingRequest, Seconds, Tokens};

impl Scheduler {
    /// Behind a sidecar, the first token of the decode leg also shows that the legs before it are over.
    pub fn first_token(&mut self, now: Seconds, leg: RequestId) {
        let decision =
            self.requests.get(&leg).filter(|_| self.config.behind_sidecar).and_then(|entry| entry.decision.as_ref());
        for early in Vec::from_iter(decision.into_iter().flat_map(Decision::early_legs).map(|early| early.leg)) {
            self.first_token(now, early);
            self.close_leg(now, early, Ending::Served(None));
        }
        let counts_output = self.config.in_flight.add_estimated_output_tokens;
        self.with_leg(leg, |endpoint, flight| endpoint.first_token(now, flight, counts_output));
        self.share_first_token(leg);
    }

    /// Ends one prefill or encode leg, or a whole request, waiting or placed. Returns why the leg missed the cache, if
    /// the worker's usage tells.
    pub fn finish(&mut self, now: Seconds, id: RequestId, ending: Ending) -> Option<Miss> {
        let Some(entry) = self.requests.remove(&id) else {
            let &InFlight { role, parent, .. } = self.legs.get(&id)?;
            let miss = self.close_leg(now, id, ending);
            if role == Role::Encode {
                self.start_prefill(now, parent);
            }
            return miss;
        };
        if self.queue.remove(entry.queued_as, false).is_some() || entry.decision.is_none() {
            self.share_ended(entry.queued_as, ending, None);
        }
        let decision = entry.decision?;
        let usage = if let Ending::Served(usage) = ending { usage } else { None };
        let (input, output) = usage.map_or((entry.request.prompt_tokens(), 0), |usage| (usage.prompt, usage.output));
        self.flow_control
            .iter_mut()
            .for_each(|control| control.served(now, &entry.request, input as f64 + 2.0 * output as f64));
        if let Some(first_token) = self.legs.get(&id).filter(|_| output > 1).and_then(|decode| decode.answered)
            && let Some(pod) = self.pod_mut(decision.decode.endpoint)
        {
            pod.time_tokens((now - first_token) / (output - 1) as f64);
        }
        self.close_legs(now, &decision, ending)
    }

    /// The decode endpoint will compute the prompt itself after all.
    pub fn unsplit(&mut self, now: Seconds, id: RequestId) {
        self.drop_legs(now, id, Role::Prefill);
        self.start_prefill(now, id);
    }

    /// The gateway says which endpoint answered. If that is a fallback, the decode leg's load and prompt move there.
    pub fn served_by(&mut self, now: Seconds, id: RequestId, address: &str) {
        let Some(leg) = self.legs.get(&id).filter(|_| self.requests.contains_key(&id)) else { return };
        let served = self.balancer.endpoints.iter().find(|endpoint| endpoint.pod.address == address);
        let Some(served) = served.filter(|served| served.id != leg.placement.endpoint) else { return };
        let (request, prefix) = (leg.request.clone(), served.prefix_match(now, &leg.request, &mut Fork::default()));
        let placement = Placement::new(id, served.id, prefix, Miss::predict(prefix, [prefix].into_iter()));
        let split = leg.split;
        self.close_leg(now, id, Ending::Abandoned);
        self.open_leg(now, id, Role::Decode, request, placement).split = split;
        self.start_prefill(now, id);
    }

    /// Each leg that this replica has in flight: its pod, its request, and the tokens that it counts for there.
    pub fn own_legs(&self) -> impl Iterator<Item = (&Pod, &RoutingRequest, Tokens)> {
        self.legs.values().filter(|leg| !leg.is_peers).filter_map(|leg| {
            let request = self.requests.get(&leg.parent).map_or(&leg.request, |entry| &entry.request);
            Some((&self.balancer.endpoints.find(leg.placement.endpoint)?.pod, &**request, leg.load))
        })
    }

    /// Whether the request may run only where it is cached, and `prefix` shows that it is not.
    pub(super) fn lacks_required_cache(&self, request: &RoutingRequest, prefix: PrefixMatch) -> bool {
        request.only_if_cached && self.config.blocks.publish(prefix, request.tokens.is_some()).0.matched == 0
    }

    /// Counts a leg against its endpoint, which must exist, and adds it to the decision of the request `parent`.
    pub(super) fn open_leg(
        &mut self,
        now: Seconds,
        parent: RequestId,
        role: Role,
        request: Arc<RoutingRequest>,
        placement: Placement,
    ) -> &mut InFlight {
        let entry = self.requests.get_mut(&parent).expect("a leg is placed only while its request lasts");
        let decision = entry.decision.get_or_insert_with(|| Decision::new(placement));
        match role {
            Role::Decode => decision.decode = placement,
            Role::Prefill => decision.prefill = Some(placement),
            Role::Encode => decision.encode.push(placement),
        }
        entry.needs_encoders &= role != Role::Encode;
        self.legs.entry(parent).and_modify(|decode| decode.split |= role == Role::Prefill);
        // To a driver that runs an early leg itself, the whole reply is that leg's first token.
        let streamed = request.streamed || role != Role::Decode && !self.config.behind_sidecar;
        let output = self.config.in_flight.output(&request).filter(|_| role == Role::Decode).unwrap_or(0);
        let flight = self.balancer.endpoints.update(placement.endpoint, |endpoint| {
            let mut flight = endpoint.start(now, parent, role, request, placement, streamed);
            (flight.load, endpoint.pod.tokens) = (flight.load + output, endpoint.pod.tokens + output);
            if role == Role::Encode {
                endpoint.start_prefill(now, &mut flight);
            }
            flight
        });
        let mut flight = flight.expect("its endpoint has just been chosen");
        self.meter_start(now, self.requests[&parent].arrived, &mut flight);
        if let Some(source) = placement.source {
            self.balancer.occupy_links(now, placement.endpoint, source, placement.prefix.pulled);
        }
        self.share_placed(&flight);
        self.legs.entry(placement.leg).insert(flight).into_mut()
    }

    /// Starts the clock on the leg that computes a request's prompt, unless that is known to wait for encoders.
    pub(super) fn start_prefill(&mut self, now: Seconds, id: RequestId) {
        let Some(decision) = self.requests.get(&id).and_then(|entry| entry.decision.as_ref()) else { return };
        if self.config.behind_sidecar || !decision.encode.iter().any(|encode| self.legs.contains_key(&encode.leg)) {
            let leg = decision.prefill.unwrap_or(decision.decode).leg;
            self.with_leg(leg, |endpoint, flight| endpoint.start_prefill(now, flight));
            self.share_prefill(leg);
        }
    }

    /// Takes a request's prefill or encode legs out of its decision, and abandons those that have not ended.
    pub(super) fn drop_legs(&mut self, now: Seconds, id: RequestId, role: Role) {
        let Some(decision) = self.requests.get_mut(&id).and_then(|entry| entry.decision.as_mut()) else { return };
        let legs = if role == Role::Encode {
            std::mem::take(&mut decision.encode)
        } else {
            Vec::from_iter(decision.prefill.take())
        };
        legs.into_iter().for_each(|placement| _ = self.close_leg(now, placement.leg, Ending::Abandoned));
    }

    /// Closes all legs that are still open. Which leg a failure was in cannot be told, so it counts against decode.
    pub(super) fn close_legs(&mut self, now: Seconds, decision: &Decision, ending: Ending) -> Option<Miss> {
        let early_ending = if matches!(ending, Ending::Served(_)) { Ending::Served(None) } else { Ending::Abandoned };
        decision.early_legs().for_each(|early| _ = self.close_leg(now, early.leg, early_ending));
        self.close_leg(now, decision.decode.leg, ending)
    }

    fn close_leg(&mut self, now: Seconds, id: RequestId, ending: Ending) -> Option<Miss> {
        let mut flight = self.legs.remove(&id)?;
        self.meter_end(now, &flight, ending);
        if let Some(charge) = flight.charge {
            self.balancer.homes.finish(charge, flight.output(ending));
        }
        self.blame.record(now, &mut self.balancer.endpoints, &flight, ending, self.config.behind_sidecar);
        let endpoints = &mut self.balancer.endpoints;
        let miss = endpoints.update(flight.placement.endpoint, |endpoint| endpoint.finish(now, &mut flight, ending));
        self.share_ended(id, ending, Some(&flight));
        miss?
    }

    fn with_leg(&mut self, id: RequestId, act: impl FnOnce(&mut Endpoint, &mut InFlight)) {
        if let Some(flight) = self.legs.get_mut(&id) {
            self.balancer.endpoints.update(flight.placement.endpoint, |endpoint| act(endpoint, flight));
        }
    }
}
