//! Makes the replicas' queues one.
//!
//! Every replica queues the peers' held legs beside its own, so all have the same order. When the next leg to release
//! is a peer's, the replica reserves the endpoint for it and sends nothing there until the peer has placed the leg.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::update::{HeldLeg, ReplicaId};
use crate::cost::balancer::{HeldWork, PendingLeg};
use crate::{EndpointId, RequestId, RoutingRequest, Scheduler, Seconds};

/// How long an endpoint is left for a peer's leg. A peer that takes longer sees the fleet otherwise, or is cut off.
const RESERVATION: Seconds = 0.05;

#[derive(Clone, Copy, Debug)]
pub(super) struct PeersHeldLeg {
    owner: ReplicaId,
    /// The last endpoint that was reserved for it.
    reserved: Option<EndpointId>,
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
        match reservation.filter(|&(leg, _)| leg == id) {
            Some((_, until)) if now < until => return false,
            Some((_, until)) => {
                let silent = self.replicas.peers.get_mut(&owner).filter(|peer| peer.heard <= until - RESERVATION);
                let its_legs = silent.map(|peer| std::mem::take(&mut peer.held)).unwrap_or_default();
                its_legs.into_values().chain([id]).for_each(|id| self.release_peers(Some(id), false));
            }
            None => {
                self.replicas.held.insert(id, PeersHeldLeg { owner, reserved: Some(best) });
                self.balancer.endpoints.update(best, |endpoint| endpoint.reserved = Some((id, now + RESERVATION)));
            }
        }
        true
    }

    /// How many of the legs in the queue are the peers'.
    pub(crate) fn peers_queued(&self) -> usize {
        if self.replicas.held.is_empty() { 0 } else { self.queue.legs().filter(|&(id, ..)| self.is_peers(id)).count() }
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
        let (choice, id) = (self.balancer.choose(now, &leg, &HeldWork::new()).ok()?, self.new_id());
        self.replicas.held.insert(id, PeersHeldLeg { owner, reserved: None });
        self.hold_leg(now, id, id, leg, &choice);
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
