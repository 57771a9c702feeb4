//! Makes the replicas' queues one.
//!
//! Every replica queues the peers' held legs beside its own, so all have the same order. When the next leg to release
//! is a peer's, the replica reserves the endpoint for it and sends nothing there until the peer has placed the leg.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::update::{HeldLeg, ReplicaId};
use crate::cost::balancer::PendingLeg;
use crate::{EndpointId, RequestId, RoutingRequest, Scheduler, Seconds};

/// How long an endpoint is left for a peer's leg. A peer that takes longer sees the fleet otherwise, or is cut off.
const RESERVATION: Seconds = 0.05;
/// A peer that leaves so many reservations of an endpoint unused cannot reach it, and gets no more until it uses it.
const MAX_UNUSED: u32 = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct PeersHeldLeg {
    owner: ReplicaId,
    /// The last endpoint that was reserved for it.
    reserved: Option<EndpointId>,
}

/// The reservations of one endpoint that a peer has left unused since it last placed a leg there.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Unused {
    count: u32,
    /// The endpoint's last request when the latest ran out. The peer gets no other until the endpoint has a new one.
    last_request: Option<RequestId>,
}

impl Scheduler {
    /// Whether a held leg is another replica's.
    pub(crate) fn is_peers(&self, id: RequestId) -> bool {
        self.replicas.held.contains_key(&id)
    }

    /// Takes the place of releasing a peer's leg to `best`. Returns whether that changed anything.
    pub(crate) fn leave_room(&mut self, now: Seconds, id: RequestId, best: EndpointId) -> bool {
        let PeersHeldLeg { owner, reserved } = self.replicas.held[&id];
        let reservation = reserved.and_then(|endpoint| self.balancer.endpoints.find(endpoint)?.reserved);
        match reserved.zip(reservation.filter(|&(leg, _)| leg == id)) {
            Some((_, (_, until))) if now < until => return false,
            Some((endpoint, _)) => {
                let last_request = self.balancer.endpoints.update(endpoint, |endpoint| {
                    endpoint.reserved = None;
                    endpoint.last_request
                });
                let peer = self.replicas.peers.get_mut(&owner).expect("a peer's legs leave with it");
                let unused = peer.unused.entry(endpoint).or_default();
                *unused = Unused { count: unused.count + 1, last_request };
            }
            None if self.is_passed_over(id, best) => return false,
            None => {
                self.replicas.held.insert(id, PeersHeldLeg { owner, reserved: Some(best) });
                self.balancer.endpoints.update(best, |endpoint| endpoint.reserved = Some((id, now + RESERVATION)));
            }
        }
        true
    }

    /// Whether a held leg is that of a peer which has lost its turn at an endpoint. It keeps its place in the queue.
    pub(crate) fn is_passed_over(&self, id: RequestId, endpoint: EndpointId) -> bool {
        let peer = self.replicas.held.get(&id).and_then(|leg| self.replicas.peers.get(&leg.owner));
        peer.and_then(|peer| peer.unused.get(&endpoint)).is_some_and(|unused| {
            unused.count >= MAX_UNUSED
                || unused.last_request == self.balancer.endpoints.find(endpoint).map(|one| one.last_request)
        })
    }

    /// How many of the legs in the queue are the peers'.
    pub(crate) fn peers_queued(&self) -> usize {
        if self.replicas.held.is_empty() { 0 } else { self.queue.legs().filter(|held| self.is_peers(held.id)).count() }
    }

    /// Queues a peer's leg, unless no endpoint here could take it.
    pub(super) fn hold_peers(&mut self, now: Seconds, owner: ReplicaId, held: &HeldLeg) -> Option<RequestId> {
        let best = self.balancer.endpoints.find(*self.replicas.endpoints.get(&held.endpoint)?)?;
        let request = RoutingRequest {
            prompt: held.prompt.unpack(),
            conversation: held.conversation,
            model: best.models.iter().find(|model| held.model_hash == Some(xxh3_64(model.as_bytes()))).cloned(),
            priority: held.priority,
            streamed: held.streamed,
            ..RoutingRequest::default()
        };
        let leg = PendingLeg { tenant: held.tenant_hash.clone(), ..PendingLeg::new(Arc::new(request), held.role, &[]) };
        let (choice, id) = (self.balancer.choose_on_arrival(now, &leg).ok()?, self.new_id());
        self.replicas.held.insert(id, PeersHeldLeg { owner, reserved: None });
        self.balancer.reuse.set_reserve(held.reserve);
        self.queue.hold(now, held.head_start, id, id, leg, &choice);
        self.queue.follow(&self.balancer.reuse);
        Some(id)
    }

    /// Takes a peer's leg out of the queue, and ends its reservation.
    pub(super) fn release_peers(&mut self, id: Option<RequestId>, is_served: bool) {
        let Some((id, leg)) = id.and_then(|id| self.replicas.held.remove_entry(&id)) else { return };
        self.queue.remove(id, is_served);
        if let Some(endpoint) = leg.reserved {
            self.balancer.endpoints.update(endpoint, |endpoint| endpoint.reserved.take_if(|(leg, _)| *leg == id));
        }
    }
}
