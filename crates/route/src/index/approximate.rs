//! The approximate prefix index: what one endpoint probably holds, judged by what it was sent and what it reports.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::index::packed::narrow;
use crate::index::recency::recap::PackedRun;
use crate::index::recency::{FIRST_SERIAL, Fork, Reach, Recency, Serial};
use crate::{Prompt, Tokens, Usage};

/// Assumed until the endpoint shows otherwise.
const DEFAULT_CAPACITY: Tokens = 1 << 20;
const MIN_CAPACITY: Tokens = 256;
/// A worker reuses whole blocks only, so it may fall this far short of a true match.
const MIN_SLACK: Tokens = 64;
/// The prompt tokens over which the ratio of a worker's tokens to estimated ones is averaged.
const RATIO_WINDOW: f64 = 100_000.0;
/// A worker whose count of a prompt is further than this factor from the estimate is counting something else.
const MAX_RATIO: f64 = 8.0;
/// A worker keeps running requests in its cache, and so evicts others sooner than the index does. Each miss that shows
/// this takes a share of a reported size out of use, down to a least share, and each hit gives a little back.
const UNUSED_PER_MISS: f64 = 0.015;
const USED_PER_HIT: f64 = 0.002;
const LEAST_USABLE: f64 = 0.5;
/// A token this deep in a prompt costs twice the first, because it attends to all before it. For dense models of 7 to
/// 70 billion parameters, that is at 25,000 to 55,000.
const DOUBLING_DEPTH: f64 = 40_000.0;
/// The most prompts that are remembered as not yet computed.
const MAX_PENDING: usize = 256;

/// What the index publishes about one request on one endpoint. Nothing else reads the index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixMatch {
    /// Tokens that the endpoint need not compute: those contiguous from the prompt's start, and whole spans.
    pub matched: Tokens,
    /// The part of `matched` that is in spans.
    pub spans: Tokens,
    /// The part of `matched` that it loads from a slower tier.
    pub offloaded: Tokens,
    /// The part of `matched` that it pulls from another endpoint. An index publishes 0.
    pub pulled: Tokens,
    /// Further tokens, which it once held.
    pub evicted: Tokens,
    pub total: Tokens,
    /// Earlier prompts that went their own way from the end of the match. None has if the request is the next
    /// turn of a conversation; many have if all that it matches is a system prompt.
    pub branches: u32,
    /// Whether the prompt leaves its own conversation where the match ends.
    pub rewritten: bool,
}

impl PrefixMatch {
    pub fn uncached(self) -> Tokens {
        self.total - self.matched
    }

    /// What computing the uncached tokens takes, in tokens at the start of a prompt.
    pub(crate) fn work(self) -> Tokens {
        self.work_of(self.uncached() as f64) as Tokens
    }

    /// What computing so many of the prompt's last tokens takes, in tokens at the start of a prompt.
    pub(crate) fn work_of(self, tokens: f64) -> f64 {
        tokens * (1.0 + (self.total as f64 - tokens / 2.0) / DOUBLING_DEPTH)
    }

    /// The match from the prompt's start.
    pub(crate) fn leading(self) -> Tokens {
        self.matched - self.spans
    }

    /// The part of `matched` that is not in the endpoint's memory.
    pub(crate) fn fetched(self) -> Tokens {
        self.offloaded + self.pulled
    }

    /// The match if the endpoint fetched nothing.
    pub(crate) fn in_memory(self) -> Self {
        let matched = self.matched - self.fetched();
        Self { matched, spans: self.spans.min(matched), offloaded: 0, pulled: 0, ..self }
    }

    /// The match once the endpoint has pulled what it lacks from one whose match is `source`.
    pub(crate) fn pulling(self, source: Self) -> Self {
        let leading = self.leading().max(source.leading());
        let spans = self.spans.max(source.spans).min(self.total.saturating_sub(leading));
        let matched = (leading + spans).min(self.total);
        let Self { branches, rewritten, .. } = if source.leading() > self.leading() { source } else { self };
        let evicted = (self.matched + self.evicted).max(source.matched + source.evicted).saturating_sub(matched);
        Self { matched, spans, pulled: matched - self.matched, evicted, branches, rewritten, ..self }
    }
}

/// A worker's own account of its KV cache, in its own tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    pub tokens: Tokens,
    pub block_tokens: Tokens,
    /// Set if it can resume only at checkpoints, as on a model with recurrent layers. It makes one at the end of each
    /// prompt, where prompts part, and every so many tokens unless this is 0.
    pub checkpoint_interval: Option<Tokens>,
}

impl CacheSize {
    /// A cache that can resume after any block.
    pub fn new(tokens: Tokens, block_tokens: Tokens) -> Self {
        Self { tokens, block_tokens, checkpoint_interval: None }
    }
}

/// A slower tier beside a worker's memory, which keeps a copy of all that the worker computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TierSize {
    /// In the worker's own tokens.
    pub tokens: Tokens,
    /// Whether it outlasts a restart of the worker, as a disk does.
    pub persists: bool,
}

/// What the index believed when a prompt was sent, to be held against what the worker says of it.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    serial: Serial,
    total: Tokens,
    held: Reach,
    /// The part of `held` that the worker can reuse.
    resumable: Tokens,
    seen: Reach,
    /// The tokens of the spans that were held, if the prompt has spans.
    held_spans: Option<Tokens>,
    /// The runs just before `serial` that are spans which the endpoint had never been sent.
    new_spans: u64,
    /// Whether the worker had computed the match. If it was still at it, a miss proves nothing.
    settled: bool,
    /// The tokens that the worker was told to pull.
    pub(crate) pulled: Tokens,
}

#[derive(Debug)]
pub struct PrefixIndex {
    /// What the worker holds in any tier. Its usage does not tell tiers apart, so this is what the usage corrects.
    recency: Recency,
    /// The slower tier, and the part of `recency` that is in memory.
    tier: Option<Box<(TierSize, Recency)>>,
    reported: Option<CacheSize>,
    /// The worker's tokens for each estimated one.
    ratio: f64,
    /// The share of a reported size that is taken to hold the latest prompts.
    usable: f64,
    /// Prompts before this are taken to be computed.
    computed: Serial,
    /// The prompts that have had no reply, each with the tokens of it that were computed when it was sent.
    pending: VecDeque<(Serial, Tokens)>,
}

/// What an index holds and has learned, for another replica's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IndexRecap {
    pub runs: Vec<PackedRun>,
    capacity: u32,
    ratio: f64,
}

impl IndexRecap {
    pub(crate) fn bytes(&self) -> usize {
        self.runs.iter().map(PackedRun::bytes).sum()
    }
}

impl Default for PrefixIndex {
    fn default() -> Self {
        let mut recency = <Recency>::default();
        recency.resize(DEFAULT_CAPACITY);
        let (tier, reported, pending) = Default::default();
        Self { recency, tier, reported, ratio: 1.0, usable: 1.0, computed: FIRST_SERIAL, pending }
    }
}

impl PrefixIndex {
    /// Takes time logarithmic in the length of each stretch between forks, and changes nothing.
    pub fn lookup(&self, prompt: &Prompt) -> PrefixMatch {
        self.lookup_after(prompt, &mut Fork::default())
    }

    /// A lookup that is one of a series over endpoints, which share what `fork` has found.
    pub(crate) fn lookup_after(&self, prompt: &Prompt, fork: &mut Fork) -> PrefixMatch {
        let (held, seen) = self.recency.lookup_after(&prompt.blocks, fork);
        let (spans, seen_spans) = lookup_spans(&self.recency, prompt, held.tokens);
        let once_held = seen.tokens + if prompt.spans_beyond(seen.tokens).is_empty() { 0 } else { seen_spans };
        let evicted = once_held.saturating_sub(held.tokens + spans);
        let matched = self.resumable(held) + spans;
        let rewritten = prompt.is_rewritten_at(seen.tokens, seen.branches);
        let in_memory = |memory: &Recency| {
            let leading = memory.lookup(&prompt.blocks).0.tokens;
            leading + lookup_spans(memory, prompt, leading).0
        };
        let offloaded = self.memory().map_or(0, |memory| matched.saturating_sub(in_memory(memory)));
        let (total, branches) = (prompt.tokens(), held.branches);
        PrefixMatch { matched, spans, offloaded, pulled: 0, evicted, total, branches, rewritten }
    }

    /// The tokens at the end of a prompt's match that the worker has been sent, and may not have computed yet.
    pub(crate) fn uncomputed(&self, prompt: &Prompt) -> Tokens {
        let (held, _) = self.recency.lookup(&prompt.blocks);
        held.tokens - self.computed_of(held)
    }

    fn computed_of(&self, held: Reach) -> Tokens {
        let pending = self.pending.binary_search_by_key(&held.run, |&(serial, _)| serial);
        pending.map_or(held.tokens, |position| held.tokens.min(self.pending[position].1))
    }

    /// The tokens of a held prefix that the worker can reuse: all, or those before its last checkpoint.
    fn resumable(&self, held: Reach) -> Tokens {
        let Some(CacheSize { block_tokens, checkpoint_interval: Some(interval), .. }) = self.reported else {
            return held.tokens;
        };
        let round_down = |tokens: Tokens, step: Tokens| {
            let theirs = (tokens as f64 * self.ratio) as Tokens;
            tokens.saturating_sub((theirs.checked_rem(step).unwrap_or(theirs) as f64 / self.ratio).ceil() as Tokens)
        };
        // The one prompt that went on from here is computed, and nothing told the worker that another would part here.
        let is_new_fork = held.branches == 1 && held.run < self.computed;
        round_down(
            if is_new_fork { held.run_start.max(round_down(held.tokens, interval)) } else { held.tokens },
            block_tokens,
        )
    }

    /// Records that the endpoint was sent `prompt`.
    pub fn insert(&mut self, prompt: &Prompt) -> Receipt {
        let (held, seen) = self.recency.lookup(&prompt.blocks);
        let resumable = self.resumable(held);
        let held_spans = prompt.has_spans().then(|| lookup_spans(&self.recency, prompt, held.tokens).0);
        let spans = prompt.spans_beyond(held.tokens);
        let (known, new): (Vec<_>, Vec<_>) = spans.iter().partition(|&&span| self.recency.lookup(&[span]).1.tokens > 0);
        known.iter().chain(&new).for_each(|&span| _ = self.recency.insert(&[span], 1));
        let serial = self.recency.insert(&prompt.blocks, prompt.whole_blocks);
        if let Some(memory) = self.memory_mut() {
            spans.iter().for_each(|&span| _ = memory.insert(&[span], 1));
            memory.insert(&prompt.blocks, prompt.whole_blocks);
        }
        self.pending.push_back((serial, self.computed_of(held)));
        if self.pending.len() > MAX_PENDING {
            self.pending.pop_front();
        }
        let (new_spans, settled) = (new.len() as u64, held.run < self.computed);
        Receipt { serial, total: prompt.tokens(), held, resumable, seen, held_spans, new_spans, settled, pulled: 0 }
    }

    pub fn set_size(&mut self, size: CacheSize) {
        self.reported = Some(size);
        self.follow_reported_size();
    }

    /// Says what slower tier the worker has, if any.
    pub(crate) fn set_tier(&mut self, size: Option<TierSize>) {
        let memory = self.tier.take().map(|tier| tier.1);
        self.tier = size.map(|size| {
            let memory = memory.unwrap_or_else(|| {
                let mut memory = <Recency>::default();
                memory.resize(self.recency.capacity());
                memory.adopt(&self.recency.recap(), ());
                memory
            });
            Box::new((size, memory))
        });
        self.follow_reported_size();
    }

    /// The tokens in the worker's memory.
    pub fn tokens(&self) -> Tokens {
        self.memory().unwrap_or(&self.recency).held_tokens()
    }

    /// The tokens that only its slower tier holds.
    pub(crate) fn offloaded_tokens(&self) -> Tokens {
        self.recency.held_tokens().saturating_sub(self.tokens())
    }

    /// What its memory can hold.
    pub(crate) fn capacity(&self) -> Tokens {
        let learned = || self.memory().unwrap_or(&self.recency).capacity();
        self.reported.map_or_else(learned, |size| (size.tokens as f64 / self.ratio) as Tokens)
    }

    /// What its memory and its slower tier can hold together.
    pub(crate) fn reach(&self) -> Tokens {
        self.capacity().max(self.tier.as_ref().map_or(0, |tier| (tier.0.tokens as f64 / self.ratio) as Tokens))
    }

    /// The tokens that it can take before it loses any.
    pub(crate) fn room(&self) -> Tokens {
        self.recency.capacity() - self.recency.held_tokens()
    }

    /// The share of all its tiers that is in use.
    pub(crate) fn fill(&self) -> f64 {
        self.recency.held_tokens() as f64 / self.recency.capacity().max(1) as f64
    }

    /// The worker's tokens for each estimated one.
    pub(crate) fn ratio(&self) -> f64 {
        self.ratio
    }

    pub(crate) fn recap(&self) -> IndexRecap {
        IndexRecap { runs: self.recency.recap(), capacity: narrow(self.capacity()), ratio: self.ratio }
    }

    /// Fills in what this index has not seen. Only an empty one takes the recap's word for the cache's size.
    pub(crate) fn adopt(&mut self, recap: &IndexRecap) {
        if self.recency.held_tokens() == 0 && (1.0 / MAX_RATIO..=MAX_RATIO).contains(&recap.ratio) {
            self.ratio = recap.ratio;
            self.recency.resize(MIN_CAPACITY.max(recap.capacity.into()));
            self.follow_reported_size();
        }
        self.recency.adopt(&recap.runs, ());
        self.memory_mut().into_iter().for_each(|memory| memory.adopt(&recap.runs, ()));
    }

    /// The worker has lost all but what a lasting tier holds.
    pub(crate) fn clear(&mut self) {
        self.memory_mut().into_iter().for_each(Recency::clear);
        if !self.tier.as_ref().is_some_and(|tier| tier.0.persists) {
            self.recency.clear();
        }
    }

    pub(crate) fn computed(&mut self, receipt: &Receipt) {
        self.computed = self.computed.max(receipt.serial + 1);
        self.settle(receipt);
    }

    /// The worker never computed the prompt.
    pub(crate) fn retract(&mut self, receipt: &Receipt) {
        self.settle(receipt);
        self.recency.retract(receipt.serial, receipt.seen.tokens);
        (receipt.serial - receipt.new_spans..receipt.serial).for_each(|span| self.recency.retract(span, 0));
    }

    /// Corrects the index by the worker's usage. Returns how much of the prompt was cached, if the usage tells.
    pub(crate) fn confirm(&mut self, receipt: &Receipt, usage: Usage) -> Option<Tokens> {
        let Receipt { total, held, resumable, seen, .. } = *receipt;
        let ratio = usage.prompt as f64 / total as f64;
        if !(1.0 / MAX_RATIO..=MAX_RATIO).contains(&ratio) {
            return None;
        }
        self.ratio += (ratio - self.ratio) * total as f64 / (total as f64 + RATIO_WINDOW);
        self.follow_reported_size();

        let cached = ((usage.cached? as f64 / ratio) as Tokens).min(total);
        let slack = MIN_SLACK.max(self.reported.map_or(0, |size| size.block_tokens));
        if receipt.held_spans.is_some() || receipt.pulled > 0 {
            // The usage does not say which span was missed, or whose cache was hit, so it corrects nothing.
            let expected = resumable + receipt.held_spans.unwrap_or(0) + receipt.pulled;
            Some(if cached + slack.max(expected / 8) < expected { cached } else { cached.max(expected) })
        } else if cached + slack.max(resumable / 4) < resumable {
            self.missed(receipt);
            Some(cached)
        } else if seen.tokens > held.tokens + slack && cached > held.tokens.midpoint(seen.tokens) {
            self.outlasted(receipt);
            Some(cached)
        } else {
            self.usable = (self.usable + USED_PER_HIT).min(1.0);
            Some(cached.max(resumable))
        }
    }

    /// Caches evict their oldest first, so whatever is older than a lost prefix is lost too. The cause may be a
    /// small cache or a restart, and so one miss takes away at most half of the capacity.
    fn missed(&mut self, receipt: &Receipt) {
        if !receipt.settled {
            return;
        }
        if self.learns_size() {
            let depth = self.recency.tokens_in(receipt.held.run..=receipt.serial);
            self.recency.resize(depth.max(MIN_CAPACITY).clamp(self.capacity() / 2, self.capacity()));
        }
        self.usable = (self.usable - UNUSED_PER_MISS).max(LEAST_USABLE);
        self.recency.evict_through(receipt.held.run);
    }

    /// The worker still had a prefix that was thought evicted, and so it has all that is newer.
    fn outlasted(&mut self, receipt: &Receipt) {
        if self.learns_size() {
            self.recency.resize(self.capacity().max(self.recency.tokens_in(receipt.seen.run..)));
        }
        self.recency.restore_from(receipt.seen.run);
    }

    fn settle(&mut self, receipt: &Receipt) {
        if let Ok(position) = self.pending.binary_search_by_key(&receipt.serial, |&(serial, _)| serial) {
            self.pending.remove(position);
        }
    }

    fn learns_size(&self) -> bool {
        self.reported.is_none() && self.tier.is_none()
    }

    fn follow_reported_size(&mut self) {
        let (memory, tier) = (self.reported.map(|size| size.tokens), self.tier.as_ref().map(|tier| tier.0.tokens));
        if let Some(largest) = memory.max(tier) {
            self.recency.resize((self.usable * largest as f64 / self.ratio) as Tokens);
        }
        let capacity = self.capacity();
        self.memory_mut().into_iter().for_each(|memory| memory.resize(capacity));
    }

    /// What the worker's memory holds, if it has a slower tier too.
    fn memory(&self) -> Option<&Recency> {
        self.tier.as_ref().map(|tier| &tier.1)
    }

    fn memory_mut(&mut self) -> Option<&mut Recency> {
        self.tier.as_mut().map(|tier| &mut tier.1)
    }
}

/// The tokens of a prompt's spans that a list holds, and of those that it holds or remembers, beside a match of
/// its first `leading` tokens.
fn lookup_spans(recency: &Recency, prompt: &Prompt, leading: Tokens) -> (Tokens, Tokens) {
    let reaches = prompt.spans_beyond(leading).iter().map(|&span| recency.lookup(&[span]));
    reaches.fold((0, 0), |sums, (held, seen)| (sums.0 + held.tokens, sums.1 + seen.tokens))
}
