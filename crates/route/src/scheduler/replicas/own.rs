//! Turns what a scheduler does into updates for its peers.

use xxhash_rust::xxh3::xxh3_64;

use super::update::{Change, EndpointKey, HeldLeg, PlacedLeg, Update};
use crate::cost::balancer::PendingLeg;
use crate::endpoint::InFlight;
use crate::index::packed::{PackedPrompt, narrow};
use crate::{ConversationId, Ending, EndpointId, Placement, RequestId, ResponseId, Scheduler, Seconds};

/// While updates are not taken, the oldest are dropped beyond this size.
const MAX_OUTBOX_BYTES: usize = 16 << 20;

impl Scheduler {
    pub fn has_updates(&self) -> bool {
        !self.replicas.outbox.is_empty()
    }

    /// What the scheduler has done since the last call, for the peers' [`Self::apply_updates`].
    pub fn take_updates(&mut self) -> Vec<Update> {
        self.replicas.outbox_bytes = 0;
        self.replicas.outbox.drain(..).collect()
    }

    /// Binds a session to an endpoint, in every replica.
    pub(crate) fn bind(&mut self, now: Seconds, session: ConversationId, endpoint: EndpointId) {
        self.balancer.homes.bind_session(now, session, endpoint.0);
        self.publish(|this| Some(Change::Bound(session, this.balancer.endpoints.find(endpoint)?.key)));
    }

    /// `best` is the endpoint that the leg waits for. A leg that only some endpoints may take is not shared, since the
    /// peers would leave it room on others.
    pub(crate) fn share_held(&mut self, id: RequestId, leg: &PendingLeg, best: EndpointId, head_start: Seconds) {
        let request = &leg.request;
        if leg.avoid.is_empty() && request.subset.is_none() && request.rank.is_none() {
            self.publish(|this| {
                Some(Change::Held(HeldLeg {
                    number: id.0,
                    endpoint: this.balancer.endpoints.find(best)?.key,
                    role: leg.role,
                    prompt: PackedPrompt::new(&request.prompt),
                    conversation: request.conversation,
                    model_hash: request.model.as_ref().map(|model| xxh3_64(model.as_bytes())),
                    tenant_hash: leg.tenant.clone(),
                    priority: request.priority,
                    streamed: request.streamed,
                    head_start,
                    reserve: this.balancer.reuse.reserve(),
                }))
            });
        }
    }

    pub(crate) fn share_placed(&mut self, flight: &InFlight) {
        self.publish(|this| {
            let conversation = flight.request.conversation;
            let home = conversation.and_then(|conversation| this.balancer.homes.home(conversation));
            let (prompt, is_home) =
                (PackedPrompt::new(&flight.request.prompt), home == Some(flight.placement.endpoint.0));
            Some(Change::Placed { leg: this.describe(flight)?, prompt, conversation, is_home })
        });
        self.publish(|this| {
            let Placement { leg, prefix, source, .. } = flight.placement;
            let source = source.and_then(|source| Some(this.balancer.endpoints.find(source)?.key));
            let (offloaded, pulled) = (narrow(prefix.offloaded), narrow(prefix.pulled));
            (prefix.fetched() > 0).then_some(Change::Fetching { leg: leg.0, offloaded, pulled, source })
        });
    }

    pub(crate) fn share_stored(&mut self, response: ResponseId, holder: EndpointId) {
        self.publish(|this| Some(Change::Stored(response, this.balancer.endpoints.find(holder)?.key)));
    }

    pub(crate) fn share_moves(&mut self, moves: Vec<(u64, EndpointKey)>) {
        self.publish(|_| (!moves.is_empty()).then_some(Change::Moved(moves)));
    }

    pub(crate) fn share_prefill(&mut self, id: RequestId) {
        self.publish(|_| Some(Change::PrefillStarted(id.0)));
    }

    pub(crate) fn share_first_token(&mut self, id: RequestId) {
        let Some(timing) = self.legs.get_mut(&id).map(|flight| flight.timing.take()) else { return };
        self.publish(|_| Some(Change::FirstToken(id.0, timing)));
    }

    /// `flight` is `None` for a leg that ends without having been placed.
    pub(crate) fn share_ended(&mut self, id: RequestId, ending: Ending, flight: Option<&InFlight>) {
        let (split, timing) = flight.map_or((false, None), |flight| (flight.split, flight.timing));
        self.publish(|_| Some(Change::Ended { leg: id.0, ending, split, timing }));
    }

    pub(super) fn share_roll_call(&mut self) {
        self.publish(|this| {
            let placed = this.legs.values().filter_map(|flight| this.describe(flight)).collect();
            let held = this.queue.legs().filter(|held| !this.is_peers(held.id)).map(|held| held.id.0).collect();
            Some(Change::RollCall { placed, held })
        });
    }

    fn describe(&self, flight: &InFlight) -> Option<PlacedLeg> {
        Some(PlacedLeg {
            number: flight.placement.leg.0,
            endpoint: self.balancer.endpoints.find(flight.placement.endpoint)?.key,
            role: flight.role,
            tokens: narrow(flight.placement.prefix.total),
            uncached: narrow(flight.placement.prefix.uncached()),
            load: narrow(flight.load),
            priority: flight.request.priority,
            streamed: flight.streamed,
            is_prefilling: flight.streamed && flight.is_timed(),
            is_answered: flight.answered.is_some(),
        })
    }

    fn publish(&mut self, change: impl FnOnce(&Self) -> Option<Change>) {
        let Some(update) = self.replicas.is_sharing.then(|| change(self)).flatten().map(Update) else { return };
        let replicas = &mut self.replicas;
        replicas.outbox_bytes += update.bytes();
        replicas.outbox.push_back(update);
        while replicas.outbox_bytes > MAX_OUTBOX_BYTES
            && let Some(oldest) = replicas.outbox.pop_front()
        {
            replicas.outbox_bytes -= oldest.bytes();
        }
    }
}
