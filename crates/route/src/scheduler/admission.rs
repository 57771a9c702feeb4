//! The optional stages before the selector: shedding, flow control and the gathering of bursts.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Scheduler;
use crate::{Rejection, RequestId, Role, RoutingRequest, Seconds};

impl Scheduler {
    /// How full the pods that take `role` are, where 1 is full. `None` without such pods, or without a detector.
    pub fn saturation(&self, now: Seconds, role: Role) -> Option<f64> {
        self.saturation_of(now, Some(role))
    }

    pub(super) fn admit(&mut self, now: Seconds, id: RequestId, request: Arc<RoutingRequest>) {
        if let Some(control) = &mut self.flow_control {
            if !control.push(now, &mut self.queue, id, request) {
                self.reject_queued(now, id, Rejection::QueueFull { retry_after: 0.0 });
            }
        } else if request.sheddable && self.pool_saturation(now).is_some_and(|saturation| saturation >= 1.0) {
            self.reject(now, id, Rejection::Shed);
        } else {
            self.join_burst(now, id);
        }
    }

    /// Does one thing that is due. Returns whether there was any.
    pub(super) fn step_admission(&mut self, now: Seconds) -> bool {
        if !self.burst.0.is_empty() && now >= self.burst.1 {
            self.place_burst(now);
        } else if let Some(id) = self.flow_control.as_ref().and_then(|control| control.expired(now, &self.queue)) {
            self.reject_queued(now, id, Rejection::Expired);
        } else if self.flow_control.as_mut().is_some_and(|control| control.start_cycle(now, &self.queue)) {
            let saturation = self.pool_saturation(now).unwrap_or(f64::INFINITY);
            match self.flow_control.as_mut().and_then(|control| control.dispatch(now, &mut self.queue, saturation)) {
                Some(id) => self.join_burst(now, id),
                None => self.evict(now),
            }
        } else {
            return false;
        }
        true
    }

    /// A request goes straight to the selector unless bursts are gathered and the current one has room.
    fn join_burst(&mut self, now: Seconds, id: RequestId) {
        match self.config.burst {
            Some(burst) if self.burst.0.len() < burst.batch() => {
                if self.burst.0.is_empty() {
                    self.burst.1 = now + burst.window();
                }
                self.burst.0.push(id);
            }
            _ => self.select(now, id, None),
        }
    }

    fn place_burst(&mut self, now: Seconds) {
        let mut ids = std::mem::take(&mut self.burst.0);
        ids.retain(|id| self.requests.contains_key(id));
        let requests: Vec<_> = ids.iter().map(|id| (*id, &*self.requests[id].request)).collect();
        let places =
            self.config.burst.map(|burst| burst.place(&requests, &self.balancer.endpoints)).unwrap_or_default();
        ids.into_iter().for_each(|id| self.select(now, id, places.get(&id).copied()));
    }

    /// Ends the least urgent, then newest, of the sheddable requests that run while a more urgent one waits.
    fn evict(&mut self, now: Seconds) {
        let Some(below) = self.flow_control.as_mut().and_then(|control| control.evicts_below(now, &self.queue)) else {
            return;
        };
        let running = self.requests.iter().filter(|(_, entry)| entry.decision.is_some() && entry.request.sheddable);
        let victim = running.map(|(&id, entry)| (Reverse(entry.request.priority), id)).max();
        if let Some((_, id)) = victim.filter(|&(Reverse(priority), _)| priority < below) {
            self.reject(now, id, Rejection::Evicted);
        }
    }

    /// The saturation of the fuller of the prefill and decode stages. `None` without pods, or without a detector.
    pub fn pool_saturation(&self, now: Seconds) -> Option<f64> {
        let stages = [Role::Prefill, Role::Decode].into_iter().filter_map(|role| self.saturation(now, role));
        stages.reduce(f64::max).or_else(|| self.saturation_of(now, None))
    }

    fn saturation_of(&self, now: Seconds, role: Option<Role>) -> Option<f64> {
        let endpoints = self.balancer.endpoints.iter();
        let able = endpoints.filter(|one| one.takes_requests() && role.is_none_or(|role| one.pod.takes(role)));
        self.config.detector?.saturation(now, able.map(|endpoint| (&endpoint.pod, endpoint.load().requests)))
    }

    fn reject_queued(&mut self, now: Seconds, id: RequestId, rejection: Rejection) {
        self.reject(now, id, if self.is_empty() { Rejection::NoEndpoint } else { rejection });
    }
}
