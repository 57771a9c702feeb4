//! Several schedulers that act as one. Each tells the others what it does, and keeps their legs in its own accounts.
//!
//! `own` writes a scheduler's updates and `peers` applies the others'. `turns` makes their queues one, and `recap`
//! hands what a scheduler has learned to one that has just started. Any update may be lost or repeated: that costs
//! cache hits, and never a request.

mod own;
mod peers;
mod recap;
mod turns;
mod update;

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;

use self::peers::Peer;
use self::turns::PeersHeldLeg;
pub(crate) use self::update::EndpointKey;
pub use self::update::{ReplicaId, Update};
use super::Scheduler;
use crate::{EndpointId, RequestId, Seconds};

/// A peer that has been silent for this long is taken to be dead, and its legs to be over.
const PEER_LIFETIME: Seconds = 1.0;

#[derive(Debug, Default)]
pub(super) struct Replicas {
    is_sharing: bool,
    pub endpoints: HashMap<EndpointKey, EndpointId>,
    /// The updates that the driver has yet to take, oldest first, and their size.
    outbox: VecDeque<Update>,
    outbox_bytes: usize,
    peers: BTreeMap<ReplicaId, Peer>,
    /// The peers' held legs, by their ids in this scheduler.
    held: HashMap<RequestId, PeersHeldLeg>,
}

impl Scheduler {
    /// How often a driver calls [`Self::tick`], if updates can be lost or replicas can die.
    pub const TICK: Seconds = PEER_LIFETIME / 4.0;

    /// From now on, the scheduler keeps updates for [`Self::take_updates`].
    pub fn share(&mut self) {
        self.replicas.is_sharing = true;
    }

    /// Tells the peers which legs are open here, and forgets the peers that have fallen silent.
    pub fn tick(&mut self, now: Seconds) {
        self.share_roll_call();
        self.forget_peers_heard_before(now, now - PEER_LIFETIME);
    }

    /// Ends all peers' legs, as when their updates are known to have stopped. What they sent stays indexed.
    pub fn forget_peers(&mut self, now: Seconds) {
        self.forget_peers_heard_before(now, Seconds::INFINITY);
    }

    /// Whether any replica's legs wait for an endpoint.
    pub fn holds_legs(&self) -> bool {
        self.queue.holds_legs()
    }

    /// How many other replicas are known to be alive.
    pub fn peers(&self) -> usize {
        self.replicas.peers.len()
    }
}
