//! Warm and cold prompts, and when a cache has no room to spare for a cold one.
//!
//! A cold prompt evicts the conversations that are between two turns, and each of those comes back as a cold prompt.
//! So while conversations are being lost, a worker takes none if its running requests fill too much of its cache:
//!
//! ```text
//! crowded = running prompts × slowdown of replies × reserve > RUNNING_SHARE × cache
//! reserve = (share of prompt tokens that come back)² × min(1, share that came back evicted ÷ NOTABLE_LOSS)
//! ```
//!
//! The slowdown counts because a prompt that stalls replies keeps them in the cache while more arrive.

use std::collections::VecDeque;

use crate::{PrefixMatch, Seconds, Tokens};

/// A prompt that adds no more than one part in so many to a cache evicts too little to be cold.
const SLIGHT: Tokens = 256;
/// The share of a cache that running requests may fill, if all prompts come back and no reply is slowed.
const RUNNING_SHARE: f64 = 0.45;
/// Once this share of prompt tokens comes back evicted, the whole reserve is kept.
const NOTABLE_LOSS: f64 = 0.05;
/// Conversations count as being lost once the reserve is above the second, until it is below the first.
const LOSING: (f64, f64) = (0.4, 0.5);
/// About how many prompts, and how many replies of one endpoint, the shares and the slowdown are averaged over.
const PROMPT_MEMORY: f64 = 128.0;
const REPLY_MEMORY: f64 = 32.0;
/// A prefix at which more prompts than this have parted belongs to no one conversation.
const OWN_BRANCHES: u32 = 2;
/// A shorter reply says little of its worker's pace.
const TIMED_TOKENS: Tokens = 8;
/// One reply moves the unhindered pace by at most these factors, so about one reply in twenty is faster than it.
const PACE_STEPS: (f64, f64) = (0.9, 1.005);
/// Bounds the slowdown, so that cold prompts keep a part of every worker's time.
const MAX_SLOWDOWN: f64 = 4.0;

/// Whether most of a prompt must be computed, and that is enough to matter to a cache of this capacity.
pub(crate) fn is_cold(prefix: PrefixMatch, capacity: Tokens) -> bool {
    prefix.uncached() > prefix.matched.max(capacity / SLIGHT)
}

/// A match, less as many tokens as could be computed in the time that its loads and pulls take. `per_token` is the time
/// to compute one.
pub(crate) fn net_of_fetches(prefix: PrefixMatch, fetch_time: Seconds, per_token: Seconds) -> PrefixMatch {
    let lost = match prefix.fetched() {
        0 => return prefix,
        fetched => fetched.min((fetch_time / per_token) as Tokens),
    };
    PrefixMatch { matched: prefix.matched - lost, total: prefix.total, ..PrefixMatch::default() }
}

/// How much of recent prompts continued a conversation.
#[derive(Debug, Default)]
pub(crate) struct Reuse {
    /// The uncached tokens of the latest cold prompts.
    cold: VecDeque<Tokens>,
    /// Fading sums over prompts.
    tokens: f64,
    returning: f64,
    evicted: f64,
    reserve: f64,
    is_losing: bool,
}

impl Reuse {
    /// `prefix` is the longest that a prompt's candidates hold or once held, as it arrives.
    pub(crate) fn observe(&mut self, prefix: PrefixMatch, is_warm: bool) {
        if !is_warm {
            self.cold.truncate(PROMPT_MEMORY as usize - 1);
            self.cold.push_front(prefix.uncached());
        }
        let own = if prefix.branches <= OWN_BRANCHES { prefix.matched } else { 0 };
        let add = |sum: &mut f64, amount: Tokens| *sum += amount as f64 - *sum / PROMPT_MEMORY;
        add(&mut self.tokens, prefix.total);
        add(&mut self.returning, own + prefix.evicted);
        add(&mut self.evicted, prefix.evicted);
        let share = |tokens: f64| tokens / self.tokens.max(1.0);
        self.set_reserve(share(self.returning).powi(2) * (share(self.evicted) / NOTABLE_LOSS).min(1.0));
    }

    /// Stands until the next prompt comes. It may be another replica's.
    pub(crate) fn set_reserve(&mut self, reserve: f64) {
        if (0.0..=1.0).contains(&reserve) {
            self.reserve = reserve;
            self.is_losing = reserve > if self.is_losing { LOSING.0 } else { LOSING.1 };
        }
    }

    /// Whether most prompts continue conversations, and the caches cannot keep them all.
    pub(crate) fn is_losing(&self) -> bool {
        self.is_losing
    }

    /// From 0, if caches lose nothing that is wanted again, to 1, if every prompt comes back and many too late.
    pub(crate) fn reserve(&self) -> f64 {
        self.reserve
    }

    /// The share of recent cold tokens that came in prompts with no more than these.
    pub(crate) fn cold_share_up_to(&self, tokens: Tokens) -> f64 {
        let shorter: Tokens = self.cold.iter().filter(|&&cold| cold <= tokens).sum();
        shorter as f64 / self.cold.iter().sum::<Tokens>().max(1) as f64
    }

    /// `occupancy` is the share of a cache that running prompts fill, times the slowdown of their replies.
    pub(crate) fn is_crowded(&self, occupancy: f64) -> bool {
        occupancy * self.reserve > RUNNING_SHARE
    }
}

/// How fast an endpoint writes its replies, and how fast it does when nothing hinders them.
#[derive(Debug, Default)]
pub(crate) struct ReplyPace {
    /// The time for one token of the fastest replies.
    unhindered: Option<Seconds>,
    /// Fading sums over replies.
    time: Seconds,
    tokens: f64,
}

impl ReplyPace {
    /// A reply took this `time` for so many `tokens` after its first.
    pub(crate) fn observe(&mut self, time: Seconds, tokens: Tokens) {
        if tokens >= TIMED_TOKENS && time > 0.0 {
            let each = time / tokens as f64;
            let step = |known: Seconds| each.clamp(PACE_STEPS.0 * known, PACE_STEPS.1 * known);
            self.unhindered = Some(self.unhindered.map_or(each, step));
            self.time += time - self.time / REPLY_MEMORY;
            self.tokens += tokens as f64 - self.tokens / REPLY_MEMORY;
        }
    }

    pub(crate) fn slowdown(&self) -> f64 {
        self.unhindered.map_or(1.0, |each| (self.time / self.tokens / each).clamp(1.0, MAX_SLOWDOWN))
    }
}
