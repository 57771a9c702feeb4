//! Keeps the peers' legs in this scheduler's accounts, from their updates.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashSet;

use super::turns::Unused;
use super::update::{Change, EndpointKey, LegNumber, PlacedLeg, ReplicaId, Update};
use crate::cost::speed::Sample;
use crate::endpoint::{Endpoint, InFlight};
use crate::{Ending, EndpointId, Miss, Placement, PrefixMatch, RequestId, RoutingRequest, Scheduler, Seconds, Tokens};

/// With more peers than this, the one that has been silent longest is forgotten.
const MAX_PEERS: usize = 256;
/// How a leg is taken to have ended if its peer has not said. Its prompt most likely reached the worker's cache.
const UNHEARD: Ending = Ending::Served(None);

#[derive(Debug, Default)]
pub(super) struct Peer {
    pub heard: Seconds,
    /// The ids under which its held legs wait in this scheduler's queue.
    pub held: BTreeMap<LegNumber, RequestId>,
    placed: BTreeMap<LegNumber, Box<InFlight>>,
    pub unused: BTreeMap<EndpointId, Unused>,
}

impl Scheduler {
    /// Takes in another replica's updates, in the order in which it made them.
    pub fn apply_updates(&mut self, now: Seconds, from: ReplicaId, updates: &[Update]) {
        let mut peer = self.replicas.peers.remove(&from).unwrap_or_default();
        if self.replicas.peers.len() >= MAX_PEERS {
            let oldest = self.replicas.peers.values().map(|peer| peer.heard).fold(now, Seconds::min);
            self.forget_peers_heard_before(now, oldest.next_up());
        }
        peer.heard = now;
        updates.iter().for_each(|Update(change)| self.apply(now, from, &mut peer, change));
        self.replicas.peers.insert(from, peer);
    }

    pub(super) fn forget_peers_heard_before(&mut self, now: Seconds, time: Seconds) {
        for (_, mut peer) in Vec::from_iter(self.replicas.peers.extract_if(.., |_, peer| peer.heard < time)) {
            self.call_roll(now, &mut peer, &[], &[]);
        }
    }

    fn apply(&mut self, now: Seconds, from: ReplicaId, peer: &mut Peer, change: &Change) {
        match *change {
            Change::Held(ref leg) => {
                self.release_peers(peer.held.remove(&leg.number), false);
                peer.held.extend(self.hold_peers(now, from, leg).map(|id| (leg.number, id)));
            }
            Change::Placed { ref leg, ref prompt, conversation, is_home } => {
                let request = RoutingRequest { prompt: prompt.unpack(), conversation, ..RoutingRequest::default() };
                self.open_peers(now, peer, leg, request, is_home);
            }
            Change::Fetching { leg, offloaded, pulled, source } => {
                self.fetch_peers(now, peer, leg, [offloaded, pulled].map(Tokens::from), source);
            }
            Change::PrefillStarted(leg) => {
                self.with_peers(peer, leg, |endpoint, flight| endpoint.start_prefill(now, flight));
            }
            Change::FirstToken(leg, timing) => self.answer_peers(now, peer, leg, timing),
            Change::Ended { leg, ending, split, timing } => {
                self.release_peers(peer.held.remove(&leg), false);
                self.with_peers(peer, leg, |endpoint, flight| {
                    flight.split = split;
                    timing.into_iter().for_each(|timing| endpoint.observe(timing));
                });
                peer.placed.remove(&leg).into_iter().for_each(|flight| self.close_peers(now, flight, ending));
            }
            Change::RollCall { ref placed, ref held } => self.call_roll(now, peer, placed, held),
            Change::Bound(session, key) => {
                if let Some(endpoint) = self.replicas.endpoints.get(&key) {
                    self.balancer.homes.bind_session(now, session, endpoint.0);
                }
            }
            Change::Stored(response, key) => {
                self.replicas.endpoints.get(&key).inspect(|&&holder| self.responses.insert(response, holder));
            }
            Change::Endpoint { key, ref index, ref timings } => self.adopt_endpoint(key, index, timings),
            Change::Homes(ref homes) => self.adopt_homes(now, homes),
            Change::Holders(ref holders) => self.adopt_holders(holders),
            Change::Moved(ref moves) => self.adopt_moves(now, moves),
        }
    }

    /// Makes a peer's open legs those that it lists.
    fn call_roll(&mut self, now: Seconds, peer: &mut Peer, placed: &[PlacedLeg], held: &[LegNumber]) {
        let open: HashSet<_> = held.iter().copied().collect();
        peer.held.extract_if(.., |leg, _| !open.contains(leg)).for_each(|(_, id)| self.release_peers(Some(id), false));
        let open: HashSet<_> = placed.iter().map(|leg| leg.number).collect();
        for (_, flight) in peer.placed.extract_if(.., |leg, _| !open.contains(leg)) {
            self.close_peers(now, flight, UNHEARD);
        }
        for leg in placed {
            if !peer.placed.contains_key(&leg.number) {
                self.open_peers(now, peer, leg, RoutingRequest::default(), false);
            }
            if leg.is_answered {
                self.answer_peers(now, peer, leg.number, None);
            } else if leg.is_prefilling {
                self.with_peers(peer, leg.number, |endpoint, flight| endpoint.start_prefill(now, flight));
            }
        }
    }

    fn open_peers(&mut self, now: Seconds, peer: &mut Peer, leg: &PlacedLeg, request: RoutingRequest, is_home: bool) {
        let &PlacedLeg { number, role, priority, streamed, .. } = leg;
        let arrived = peer.held.get(&number).and_then(|&id| self.queue.since(id)).unwrap_or(now);
        self.release_peers(peer.held.remove(&number), true);
        peer.placed.remove(&number).into_iter().for_each(|flight| self.close_peers(now, flight, UNHEARD));
        let Some(&endpoint) = self.replicas.endpoints.get(&leg.endpoint) else { return };
        peer.unused.remove(&endpoint);
        let (total, matched) = (leg.tokens.into(), leg.tokens.saturating_sub(leg.uncached).into());
        let prefix = PrefixMatch { matched, total, ..PrefixMatch::default() };
        let placement = Placement::new(self.new_id(), endpoint, prefix, Miss::default());
        let request = Arc::new(RoutingRequest { priority, streamed, ..request });
        let charge = self.balancer.follow(role, &request, placement, is_home);
        let flight = self.balancer.endpoints.update(endpoint, |endpoint| {
            let mut flight = endpoint.start(now, placement.leg, role, request, placement, streamed);
            endpoint.pod.tokens = endpoint.pod.tokens - flight.load + u64::from(leg.load);
            (flight.load, flight.charge, flight.is_peers) = (leg.load.into(), charge, true);
            if leg.is_prefilling {
                endpoint.start_prefill(now, &mut flight);
            }
            flight
        });
        if let Some(mut flight) = flight {
            self.meter_start(now, arrived, &mut flight);
            peer.placed.insert(number, Box::new(flight));
        }
    }

    fn fetch_peers(
        &mut self,
        now: Seconds,
        peer: &mut Peer,
        leg: LegNumber,
        [offloaded, pulled]: [Tokens; 2],
        source: Option<EndpointKey>,
    ) {
        let Some(Placement { endpoint, prefix, .. }) = peer.placed.get(&leg).map(|flight| flight.placement) else {
            return;
        };
        if prefix.fetched() > 0 || offloaded + pulled > prefix.matched {
            return;
        }
        self.with_peers(peer, leg, |endpoint, flight| {
            flight.placement.prefix.offloaded = offloaded;
            endpoint.expect_pull(flight, pulled);
        });
        if let Some(&source) = source.and_then(|key| self.replicas.endpoints.get(&key)) {
            self.balancer.occupy_links(now, endpoint, source, pulled);
        }
    }

    fn answer_peers(&mut self, now: Seconds, peer: &mut Peer, leg: LegNumber, timing: Option<Sample>) {
        let counts_output = self.config.in_flight.add_estimated_output_tokens;
        self.with_peers(peer, leg, |endpoint, flight| {
            if flight.answered.is_none() {
                endpoint.first_token(now, flight, counts_output);
                timing.into_iter().for_each(|timing| endpoint.observe(timing));
            }
        });
    }

    /// A peer's failure trips no breaker here, since the fault may lie between the peer and the worker.
    fn close_peers(&mut self, now: Seconds, mut flight: Box<InFlight>, ending: Ending) {
        self.meter_end(now, &flight, ending);
        if let Some(charge) = flight.charge {
            self.balancer.homes.finish(charge, flight.output(ending));
        }
        self.balancer.endpoints.update(flight.placement.endpoint, |endpoint| endpoint.finish(now, &mut flight, ending));
    }

    fn with_peers(&mut self, peer: &mut Peer, leg: LegNumber, act: impl FnOnce(&mut Endpoint, &mut InFlight)) {
        if let Some(flight) = peer.placed.get_mut(&leg) {
            self.balancer.endpoints.update(flight.placement.endpoint, |endpoint| act(endpoint, flight));
        }
    }
}
