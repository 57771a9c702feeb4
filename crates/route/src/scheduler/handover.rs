//! Who takes over the cache of a worker that leaves, who warms one that arrives, and where each prefix has gone.
//!
//! A worker caches tokens, and the index knows hashes of text. A [`Label`] joins the two: it goes to the worker with a
//! request, and comes back when the worker offers what that request left in its cache.

use std::collections::BTreeMap;
use std::fmt;

use lru::LruCache;

use super::Scheduler;
use super::replicas::EndpointKey;
use crate::endpoint::Endpoint;
use crate::{EndpointId, Prompt, Role, Seconds, Tokens};

/// A label names no more spans than this.
const LABELLED_SPANS: usize = 32;
/// With more moved keys than this, the oldest is forgotten.
const MAX_MOVED: usize = 1 << 18;
/// How long a conversation may pause and still be known to have moved.
const MOVED_LIFETIME: Seconds = 3600.0;
/// An heir that has failed so many pulls in a row is given no more.
const MAX_FAILURES: u32 = 3;
/// A new worker is warmed by at most so many others, which together fill at most one part in so many of its cache.
const DONORS: usize = 4;
const WARMED_PART: Tokens = 4;

/// The keys by which a later prompt is seen to build on this one: those of its end, its system prompt and its spans.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label(Vec<u64>);

impl Label {
    /// `None` for a prompt that is too short to match anything.
    pub fn of(prompt: &Prompt) -> Option<Self> {
        let end = prompt.blocks[..prompt.whole_blocks].last().map(|block| block.key);
        let spans = prompt.spans.iter().take(LABELLED_SPANS).map(|span| span.key);
        let keys = Vec::from_iter(end.into_iter().chain(prompt.preamble_key()).chain(spans));
        (!keys.is_empty()).then_some(Self(keys))
    }

    /// The inverse of `to_string`. Whatever is not a key is skipped.
    pub fn parse(text: &str) -> Self {
        Self(text.split('.').take(LABELLED_SPANS + 2).filter_map(|key| u64::from_str_radix(key, 16).ok()).collect())
    }
}

impl fmt::Display for Label {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(nth, key)| write!(out, "{}{key:x}", if nth > 0 { "." } else { "" }))
    }
}

/// One worker's handover. It outlasts the worker's endpoint.
#[derive(Debug)]
pub struct Handover {
    source: EndpointId,
    role: Option<Role>,
    format: u64,
    heirs: BTreeMap<EndpointId, Heir>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Heir {
    given: Tokens,
    failures: u32,
}

impl Handover {
    /// A pull by an heir of [`Scheduler::choose_heir`] has succeeded.
    pub fn pulled(&mut self, heir: EndpointId) {
        self.heirs.entry(heir).and_modify(|heir| heir.failures = 0);
    }

    /// An heir of [`Scheduler::choose_heir`] has failed to pull so many tokens.
    pub fn failed(&mut self, heir: EndpointId, tokens: Tokens) {
        let Heir { given, failures } = self.heirs.entry(heir).or_default();
        (*given, *failures) = (given.saturating_sub(tokens), *failures + 1);
    }

    fn is_heir(&self, endpoint: &Endpoint) -> bool {
        endpoint.takes_requests() && self.is_peer(endpoint)
    }

    fn is_peer(&self, endpoint: &Endpoint) -> bool {
        endpoint.id != self.source && endpoint.role == self.role && endpoint.format == Some(self.format)
    }
}

/// The heir of each key that was handed over, and since when. A key enters the heir's index when a prompt brings the
/// blocks before it.
#[derive(Debug)]
pub(super) struct Moved(LruCache<u64, (EndpointId, Seconds)>);

impl Default for Moved {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl Moved {
    /// The endpoint has lost its cache.
    pub(super) fn forget(&mut self, heir: EndpointId) {
        let lost = Vec::from_iter(self.0.iter().filter(|(_, moved)| moved.0 == heir).map(|(&key, _)| key));
        lost.iter().for_each(|key| _ = self.0.pop(key));
    }

    fn trim(&mut self, now: Seconds) {
        while self.0.len() > MAX_MOVED || self.0.peek_lru().is_some_and(|(_, moved)| now - moved.1 > MOVED_LIFETIME) {
            self.0.pop_lru();
        }
    }
}

impl Scheduler {
    /// `None` if no other worker could read the endpoint's KV.
    pub fn begin_handover(&self, source: EndpointId) -> Option<Handover> {
        let endpoint = self.balancer.endpoints.find(source)?;
        Some(Handover { source, role: endpoint.role, format: endpoint.format?, heirs: BTreeMap::new() })
    }

    pub fn has_heirs(&self, handover: &Handover) -> bool {
        self.balancer.endpoints.iter().any(|endpoint| handover.is_heir(endpoint))
    }

    /// The endpoint that is to pull the next so many tokens, which is the one with the emptiest cache. `None` once all
    /// have their share, or if the only one left is `except`.
    ///
    /// An heir fills its free room. If that is little, one of `n` heirs gives up the oldest `1/(n + 1)` of its cache,
    /// which is what it would lose if all the caches were one.
    pub fn choose_heir(
        &self,
        handover: &mut Handover,
        tokens: Tokens,
        except: Option<EndpointId>,
    ) -> Option<EndpointId> {
        let heirs = self.balancer.endpoints.iter().filter(|endpoint| handover.is_heir(endpoint));
        let count = heirs.clone().count() as Tokens;
        let fullness = |endpoint: &Endpoint| {
            let Heir { given, failures } = handover.heirs.get(&endpoint.id).copied().unwrap_or_default();
            let (held, capacity) = (endpoint.index.tokens(), endpoint.index.capacity().max(1));
            let share = capacity.saturating_sub(held).max(capacity / (count + 1));
            let fullness = held.saturating_add(given) as f64 / capacity as f64;
            (given < share && failures < MAX_FAILURES && Some(endpoint.id) != except).then_some((endpoint.id, fullness))
        };
        let (id, _) = heirs.filter_map(fullness).min_by(|one, other| one.1.total_cmp(&other.1))?;
        let heir = handover.heirs.entry(id).or_default();
        heir.given = heir.given.saturating_add(tokens);
        Some(id)
    }

    /// Each of these endpoints now holds what the request with that label left in a cache.
    pub fn handed_over(&mut self, now: Seconds, moves: &[(Label, EndpointId)]) {
        let key = |id| Some(self.balancer.endpoints.find(id)?.key);
        let moves = moves.iter().filter_map(|(label, heir)| Some((label, key(*heir)?)));
        let moves = Vec::from_iter(moves.flat_map(|(label, heir)| label.0.iter().map(move |&key| (key, heir))));
        self.adopt_moves(now, &moves);
        self.share_moves(moves);
    }

    /// The endpoints that hold popular prefixes for one that has just started, and the tokens to ask each for.
    pub fn donors(&self, new: EndpointId) -> Vec<(EndpointId, Tokens)> {
        let endpoints = &self.balancer.endpoints;
        let Some((handover, new)) = self.begin_handover(new).zip(endpoints.find(new)) else { return Vec::new() };
        let holds = |one: &&Endpoint| one.up && one.index.tokens() > 0 && handover.is_peer(one);
        let mut donors = Vec::from_iter(endpoints.iter().filter(holds));
        donors.sort_by_key(|donor| std::cmp::Reverse(donor.index.tokens()));
        donors.truncate(DONORS);
        donors.iter().map(|donor| (donor.id, new.index.capacity() / WARMED_PART / donors.len() as Tokens)).collect()
    }

    /// Enters in the heirs' indexes the parts of a prompt that were handed over. [`Self::submit`] does this itself.
    pub fn follow_moves(&mut self, now: Seconds, prompt: &Prompt) {
        self.moved.trim(now);
        if self.moved.0.is_empty() {
            return;
        }
        let prefixes = prompt.blocks.iter().enumerate().map(|(last, block)| (block.key, &prompt.blocks[..=last]));
        for (key, blocks) in prefixes.chain(prompt.spans.chunks(1).map(|span| (span[0].key, span))) {
            if let Some((heir, _)) = self.moved.0.pop(&key) {
                self.balancer.inherit(heir, &Prompt::of_blocks(blocks));
            }
        }
    }

    /// Takes in moves, be they this replica's or a peer's.
    pub(super) fn adopt_moves(&mut self, now: Seconds, moves: &[(u64, EndpointKey)]) {
        for &(key, heir) in moves {
            self.replicas.endpoints.get(&heir).inspect(|&&heir| _ = self.moved.0.put(key, (heir, now)));
        }
        self.moved.trim(now);
        for request in Vec::from_iter(self.queue.legs().map(|held| held.leg.request.clone())) {
            self.follow_moves(now, &request.prompt);
        }
    }

    /// The moves that no prompt has yet followed, oldest first.
    pub(super) fn recap_moves(&self) -> Vec<(u64, EndpointKey)> {
        let with_key = |(&key, &(heir, _))| Some((key, self.balancer.endpoints.find(heir)?.key));
        self.moved.0.iter().rev().filter_map(with_key).collect()
    }
}
