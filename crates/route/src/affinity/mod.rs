//! Conversation affinity: each conversation has a home, and a new one is given the place that is next, or lightest.
//!
//! A place is a data-parallel rank or a worker, known by a small number. Nothing here reads a clock, draws a random
//! number or depends on a table's order, so replicas that make the same calls agree.

pub(crate) mod ledger;
pub(crate) mod ranks;
pub(crate) mod responses;

use self::ledger::{AffinityCandidate, AffinityCharge, ConversationId, Ledger};
use crate::{Seconds, Tokens};

/// A place takes no new conversation while it has this many times its share of the requests.
const FAIR_SHARES: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AffinityConfig {
    /// Whether a new conversation goes to the place with the fewest tokens, and not to the next in turn.
    pub token_aware: bool,
    /// A conversation stops counting once this many tokens for each place have been written since its last turn. The
    /// default is what a place's cache holds, and 0 is never.
    pub window: Option<Tokens>,
    /// With more conversations than this, the one that has been silent longest loses its home.
    pub max_conversations: usize,
}

impl Default for AffinityConfig {
    fn default() -> Self {
        Self { token_aware: false, window: None, max_conversations: 1 << 16 }
    }
}

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AffinityChoice {
    pub seat: AffinityCandidate,
    /// Whether it was chosen among others, and so has used its turn.
    pub in_turn: bool,
}

#[derive(Debug)]
pub struct AffinityTable {
    config: AffinityConfig,
    /// The hard cap on the requests of one place.
    max_requests: u64,
    ledger: Ledger,
    /// Of equal places, the first from here on wins.
    cursor: usize,
}

impl AffinityTable {
    /// Nothing expires until [`Self::set_size`] is called.
    pub fn new(config: AffinityConfig, max_requests: Option<u64>) -> Self {
        let ledger = Ledger::new(config.max_conversations);
        Self { config, max_requests: max_requests.unwrap_or(u64::MAX), ledger, cursor: 0 }
    }

    /// How many places there are, and what their caches hold together.
    pub fn set_size(&mut self, places: usize, cache_tokens: Tokens) {
        self.ledger.horizon = match self.config.window {
            Some(0) => Tokens::MAX,
            Some(window) => window.saturating_mul(places as Tokens),
            None => cache_tokens,
        };
    }

    pub fn home(&self, conversation: ConversationId) -> Option<usize> {
        self.ledger.home(conversation)
    }

    /// The sum of the lengths of the live conversations at a place.
    pub fn pinned(&self, place: usize) -> Tokens {
        self.ledger.account(place).pinned
    }

    /// How many conversations have a home.
    pub fn conversations(&self) -> usize {
        self.ledger.len()
    }

    /// Changes nothing. `None` only if there are no seats.
    pub fn choose(&self, conversation: ConversationId, seats: &[AffinityCandidate]) -> Option<AffinityChoice> {
        let is_full = |seat: &AffinityCandidate| seat.requests >= self.max_requests;
        let home = self.home(conversation).and_then(|home| seats.iter().find(|seat| seat.place == home));
        // If it must wait wherever it goes, it waits beside its cache.
        if let Some(&seat) = home.filter(|home| !is_full(home) || seats.iter().all(is_full)) {
            return Some(AffinityChoice { seat, in_turn: false });
        }
        let (soft_cap, most_cached) = (self.soft_cap(seats), seats.iter().map(|seat| seat.cached).max()?);
        let weight =
            |seat: &AffinityCandidate| self.ledger.account(seat.place).footprint() + (most_cached - seat.cached);
        let order = |seat: &&AffinityCandidate| {
            let crowding = u8::from(seat.requests >= soft_cap) + u8::from(is_full(seat));
            (crowding, if self.config.token_aware { weight(seat) } else { 0 }, seat.place.wrapping_sub(self.cursor))
        };
        seats.iter().min_by_key(order).map(|&seat| AffinityChoice { seat, in_turn: seats.len() > 1 })
    }

    /// Notes that a prompt of `tokens` was sent. A conversation that had no home now has one, and one that was sent
    /// away from its home keeps it.
    pub fn record(
        &mut self,
        conversation: Option<ConversationId>,
        tokens: Tokens,
        pick: AffinityChoice,
    ) -> AffinityCharge {
        if pick.in_turn {
            self.cursor = pick.seat.place + 1;
        }
        self.ledger.open(conversation, tokens, pick.seat)
    }

    /// `output` is the number of tokens generated, and `None` if the prompt was never computed.
    pub fn finish(&mut self, charge: AffinityCharge, output: Option<Tokens>) {
        self.ledger.close(charge, output);
    }

    /// Binds an llm-d session to a place, wherever it was before. A session weighs nothing in token-aware placement.
    pub(crate) fn bind_session(&mut self, now: Seconds, session: ConversationId, place: usize) {
        self.ledger.bind_session(now, session, place);
    }

    /// The place of a session whose last request came at `since` or later.
    pub(crate) fn session(&self, session: ConversationId, since: Seconds) -> Option<usize> {
        self.ledger.session(session, since)
    }

    pub(crate) fn bindings(&self) -> impl Iterator<Item = (ConversationId, usize, Seconds)> {
        self.ledger.bindings()
    }

    /// The conversation finds a new home with its next turn.
    pub(crate) fn forget(&mut self, conversation: ConversationId) {
        self.ledger.forget(conversation);
    }

    /// The place has gone, or has lost its cache. Its conversations find new homes with their next turns.
    pub fn evacuate(&mut self, place: usize) {
        self.ledger.evacuate(place);
    }

    /// The last slot of a place is kept for the conversations that live there.
    fn soft_cap(&self, seats: &[AffinityCandidate]) -> u64 {
        let requests = seats.iter().map(|seat| seat.requests);
        let share = (requests.clone().sum::<u64>() + 1).div_ceil(seats.len().max(1) as u64);
        requests.fold(FAIR_SHARES * share, u64::max).min(self.max_requests.saturating_sub(1))
    }
}
