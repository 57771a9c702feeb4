//! What the scheduler tells an autoscaler, and the notes that it keeps for that.

use super::Scheduler;
use crate::endpoint::InFlight;
use crate::queue::order::Held;
use crate::{Demand, Ending, EndpointId, RequestId, Role, Seconds, Tokens};

impl Scheduler {
    /// The traffic of all replicas, for each role that has endpoints. It is a copy of about 200 KB for each.
    pub fn demand(&mut self, now: Seconds) -> Vec<Demand> {
        let Self { meters, queue, balancer, config, .. } = self;
        let demand = |role: Role| {
            meters[role as usize].demand(
                now,
                role,
                queue.waiting(role),
                &balancer.endpoints,
                config.policy.max_in_flight,
            )
        };
        Role::ALL.into_iter().filter_map(demand).collect()
    }

    /// The legs of a role that wait in this replica. Takes time linear in the length of the queue.
    pub fn held(&self, role: Role) -> usize {
        let is_peers = |held: &Held| held.leg.role == role && self.is_peers(held.id);
        self.queue.waiting(role).legs - self.queue.legs().filter(is_peers).count()
    }

    /// About how many tokens of live conversations would have to be computed or moved if the endpoint left.
    pub fn cache_worth(&self, now: Seconds, id: EndpointId) -> Tokens {
        self.balancer.endpoints.find(id).map_or(0, |endpoint| endpoint.worth.at(now).round() as Tokens)
    }

    /// A leg's stream had so many events. Before its end, this stands in for the length that a usage would tell.
    pub fn count_events(&mut self, leg: RequestId, events: Tokens) {
        if let Some(flight) = self.legs.get_mut(&leg) {
            flight.visit.events = Some(events);
        }
    }

    pub(super) fn meter_start(&mut self, now: Seconds, arrived: Seconds, flight: &mut InFlight) {
        let meter = &mut self.meters[flight.role as usize];
        meter.start(now, arrived, flight, &mut self.balancer.endpoints);
        meter.follow_queue(now, self.queue.unplaced(flight.role));
    }

    pub(super) fn meter_end(&mut self, now: Seconds, flight: &InFlight, ending: Ending) {
        self.meters[flight.role as usize].end(now, flight, ending, &self.balancer.endpoints);
    }
}
