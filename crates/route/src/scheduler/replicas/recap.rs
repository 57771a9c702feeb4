//! What a scheduler has learned, as updates for a replica that has missed it. A recap only fills gaps: what the
//! receiver knows stands.

use super::update::{Change, EndpointKey, Update};
use crate::cost::speed::{RELIABLE_SAMPLES, Sample};
use crate::index::approximate::IndexRecap;
use crate::{ConversationId, EndpointId, ResponseId, Scheduler, Seconds};

/// The homes, or holders, in one update.
const HOMES_AT_ONCE: usize = 1 << 14;

impl Scheduler {
    /// What one endpoint holds, and how fast it is. Takes time linear in the size of its index.
    pub fn recap_endpoint(&self, id: EndpointId) -> Option<Update> {
        let endpoint = self.balancer.endpoints.find(id)?;
        let (index, timings) = (endpoint.index.recap(), endpoint.timings.iter().copied().collect());
        Some(Update(Change::Endpoint { key: endpoint.key, index, timings }))
    }

    /// The homes of all conversations and sessions, the holders of all stored responses, and the heirs of prefixes.
    pub fn recap_homes(&self, now: Seconds) -> Vec<Update> {
        let key = |id| Some(self.balancer.endpoints.find(id)?.key);
        let home = |(conversation, place, seen)| Some((conversation, key(EndpointId(place))?, (now - seen) as u32));
        let homes = Vec::from_iter(self.balancer.homes.bindings().filter_map(home));
        let holders = Vec::from_iter(self.responses.iter().filter_map(|(response, id)| Some((response, key(id)?))));
        let homes = homes.chunks(HOMES_AT_ONCE).map(|homes| Change::Homes(homes.to_vec()));
        let holders = holders.chunks(HOMES_AT_ONCE).map(|holders| Change::Holders(holders.to_vec()));
        let moves = self.recap_moves();
        let moves = moves.chunks(HOMES_AT_ONCE).map(|moves| Change::Moved(moves.to_vec()));
        homes.chain(holders).chain(moves).map(Update).collect()
    }

    pub(super) fn adopt_endpoint(&mut self, key: EndpointKey, index: &IndexRecap, timings: &[Sample]) {
        let Some(&id) = self.replicas.endpoints.get(&key) else { return };
        self.balancer.endpoints.update(id, |endpoint| {
            endpoint.index.adopt(index);
            if endpoint.speed.samples < RELIABLE_SAMPLES && endpoint.timings.len() < timings.len() {
                timings.iter().for_each(|&timing| endpoint.observe(timing));
            }
        });
        self.balancer.adopt(id, &index.runs);
    }

    pub(super) fn adopt_holders(&mut self, holders: &[(ResponseId, EndpointKey)]) {
        for &(response, key) in holders {
            self.replicas.endpoints.get(&key).inspect(|&&holder| self.responses.adopt(response, holder));
        }
    }

    pub(super) fn adopt_homes(&mut self, now: Seconds, homes: &[(ConversationId, EndpointKey, u32)]) {
        for &(conversation, key, age) in homes {
            if let (None, Some(endpoint)) = (self.balancer.homes.home(conversation), self.replicas.endpoints.get(&key))
            {
                self.balancer.homes.bind_session(now - f64::from(age), conversation, endpoint.0);
            }
        }
    }
}
