//! Sends a follow-up to the endpoint that stores the response that it follows, under either selector.

use super::Scheduler;
use crate::{EndpointId, RequestId, ResponseId, Role, RoutingRequest};

impl Scheduler {
    /// The endpoint of this decode leg stores the response.
    pub fn stored(&mut self, leg: RequestId, response: ResponseId) {
        if let Some(holder) = self.legs.get(&leg).map(|flight| flight.placement.endpoint) {
            self.responses.insert(response, holder);
            self.share_stored(response, holder);
        }
    }

    /// The endpoints that must not get a request, in order of id: those that have `failed` it and, if the holder of the
    /// response that it follows can take it, all others that decode.
    pub(super) fn to_avoid(&self, request: &RoutingRequest, failed: &[EndpointId]) -> Vec<EndpointId> {
        let (endpoints, mut avoid) = (&self.balancer.endpoints, failed.to_vec());
        avoid.sort_unstable();
        let holder = request.previous_response.and_then(|response| endpoints.find(self.responses.get(response)?));
        if let Some(holder) = holder
            && holder.is_allowed(request, &avoid)
            && holder.serves(request.model.as_deref())
            && request.rank.is_none_or(|rank| holder.rank == Some(rank))
        {
            let others = endpoints.iter().filter(|other| other.id != holder.id && other.pod.takes(Role::Decode));
            avoid.extend(others.map(|other| other.id));
            avoid.sort_unstable();
        }
        avoid
    }
}
