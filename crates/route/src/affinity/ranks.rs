//! Placement among the data-parallel ranks of one engine. It is the router's rules for a caller that can look into
//! the caches, holds nothing back and has no clock: costs are in tokens.

use crate::cost::price::{Candidate, Market};
use crate::{
    AffinityCharge, AffinityChoice, AffinityConfig, AffinityTable, CacheSize, ConversationId, EndpointId, Load, Policy,
    PrefixIndex, PrefixMatch, Prompt, Tokens,
};

#[derive(Clone, Copy, Debug)]
pub struct RanksConfig {
    pub ranks: usize,
    /// The size of each rank's cache.
    pub cache: CacheSize,
    /// The hard cap: a rank with this many is passed over while another has room.
    pub max_requests: u64,
    /// Conversation affinity. Without it, conversations' names are ignored.
    pub affinity: Option<AffinityConfig>,
}

/// A request that looks for a rank.
#[derive(Clone, Copy, Debug)]
pub struct RankRequest<'a> {
    pub prompt: &'a Prompt,
    pub conversation: Option<ConversationId>,
    /// The rank that the client asked for, which must exist. Only a conversation's home overrides it.
    pub rank: Option<usize>,
    /// How much of the prompt each rank's cache holds now.
    pub cached: &'a [Tokens],
}

/// A request on its rank. Give it to [`Ranks::finish`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RankPlacement {
    rank: usize,
    tokens: Tokens,
    /// `None` once the prompt is computed.
    uncached: Option<Tokens>,
    charge: Option<AffinityCharge>,
}

impl RankPlacement {
    pub fn rank(&self) -> usize {
        self.rank
    }
}

#[derive(Debug)]
struct Rank {
    /// An index of what a cache cannot tell: the prompts that still wait, and where prompts have branched.
    sent: PrefixIndex,
    load: Load,
}

#[derive(Debug)]
pub struct Ranks {
    config: RanksConfig,
    ranks: Vec<Rank>,
    homes: Option<AffinityTable>,
    /// Of equal ranks for a request with no conversation, the first from here on wins.
    cursor: usize,
}

impl Ranks {
    pub fn new(config: RanksConfig) -> Self {
        let mut ranks: Vec<_> =
            (0..config.ranks).map(|_| Rank { sent: PrefixIndex::default(), load: Load::default() }).collect();
        ranks.iter_mut().for_each(|rank| rank.sent.set_size(config.cache));
        let mut homes = config.affinity.map(|affinity| AffinityTable::new(affinity, Some(config.max_requests)));
        homes.iter_mut().for_each(|homes| homes.set_size(config.ranks, config.cache.tokens * config.ranks as Tokens));
        Self { config, ranks, homes, cursor: 0 }
    }

    /// The sum of the lengths of a rank's live conversations.
    pub fn pinned(&self, rank: usize) -> Tokens {
        self.homes.as_ref().map_or(0, |homes| homes.pinned(rank))
    }

    pub fn place(&mut self, turn: RankRequest) -> RankPlacement {
        let named = self.homes.as_ref().zip(turn.conversation);
        let has_home = named.is_some_and(|(homes, conversation)| homes.home(conversation).is_some());
        let allowed = turn.rank.filter(|_| !has_home).map_or(0..self.ranks.len(), |rank| rank..rank + 1);
        let candidates: Vec<_> = allowed.map(|rank| self.candidate(rank, &turn)).collect();
        let pick = match named {
            Some((homes, conversation)) => {
                homes.choose(conversation, &candidates.iter().map(Candidate::seat).collect::<Vec<_>>())
            }
            None => self.follow_prefix(turn.prompt, candidates),
        };
        let pick = pick.expect("there is a rank");
        let (tokens, Rank { sent, load }) = (turn.prompt.tokens(), &mut self.ranks[pick.seat.place]);
        let uncached = tokens - pick.seat.cached;
        sent.insert(turn.prompt);
        load.requests += 1;
        load.context += tokens;
        load.prefilling += 1;
        load.queued_prefill += uncached;
        let charge = self.homes.as_mut().map(|homes| homes.record(turn.conversation, tokens, pick));
        RankPlacement { rank: pick.seat.place, tokens, uncached: Some(uncached), charge }
    }

    /// Only the first call counts.
    pub fn first_token(&mut self, stay: &mut RankPlacement) {
        if let Some(uncached) = stay.uncached.take() {
            let load = &mut self.ranks[stay.rank].load;
            load.prefilling -= 1;
            load.queued_prefill -= uncached;
        }
    }

    /// `output` is the number of tokens generated.
    pub fn finish(&mut self, mut stay: RankPlacement, output: Tokens) {
        if let Some((homes, charge)) = self.homes.as_mut().zip(stay.charge) {
            homes.finish(charge, stay.uncached.is_none().then_some(output));
        }
        self.first_token(&mut stay);
        let load = &mut self.ranks[stay.rank].load;
        load.requests -= 1;
        load.context -= stay.tokens;
    }

    fn candidate(&self, rank: usize, turn: &RankRequest) -> Candidate {
        let (Rank { sent, load }, CacheSize { tokens, block_tokens, .. }) = (&self.ranks[rank], self.config.cache);
        let (guess, cached) = (sent.lookup(turn.prompt), turn.cached[rank].min(turn.prompt.tokens()));
        // The cache has the last word, unless it only lacks a partial block or what it has yet to compute.
        let is_gone = load.prefilling == 0 && cached + block_tokens < guess.leading();
        let leading = if is_gone { cached } else { cached.max(guess.leading()) };
        let matched = (leading + guess.spans).min(guess.total);
        Candidate {
            id: EndpointId(rank),
            prefix: PrefixMatch { matched, evicted: 0, ..guess },
            load_time: 0.0,
            load: *load,
            capacity: tokens,
            is_barred: false,
            wait: load.queued_prefill as f64,
            per_token: None,
            cost: 0.0,
        }
    }

    fn follow_prefix(&mut self, prompt: &Prompt, mut candidates: Vec<Candidate>) -> Option<AffinityChoice> {
        let has_room = |candidate: &Candidate| candidate.load.requests < self.config.max_requests;
        if candidates.iter().any(has_room) {
            candidates.retain(has_room);
        }
        candidates.sort_by_key(|candidate| candidate.id.0.wrapping_sub(self.cursor));
        Policy::Cost.price(prompt.kind, Market { per_token: 1.0, reserve: 0.0 }, &mut candidates, &[]);
        let winner = candidates.iter().min_by(|a, b| a.cost.total_cmp(&b.cost))?;
        if candidates.iter().any(|other| other.id != winner.id && other.cost == winner.cost) {
            self.cursor = winner.id.0 + 1;
        }
        Some(AffinityChoice { seat: winner.seat(), in_turn: false })
    }
}
