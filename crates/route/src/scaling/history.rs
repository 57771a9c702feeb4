//! When each prefix was last used, anywhere in the fleet, whether or not a cache still has it.
//!
//! A prompt leaves a mark at 64, 96, 128, 192, 256… tokens, so one of 128,000 costs 23 table operations. The deepest
//! mark that a later prompt finds names the end of the prompt that left it, which makes the match of a next turn exact.

use std::iter::successors;

use lru::LruCache;

use super::worth::Stake;
use crate::{EndpointId, Prompt, Seconds, Tokens};

const FIRST_MARK: Tokens = 64;
/// The table holds this many marks, and so many more for each endpoint: a few times what fills a cache.
const MARKS: usize = 1 << 14;
const MARKS_PER_ENDPOINT: usize = 1 << 11;

/// The last prompt to have passed a point.
#[derive(Clone, Copy, Debug)]
struct Mark {
    /// The end of the prompt's last whole block, and the key of that block.
    end: Tokens,
    end_key: u64,
    /// How much of the prompt had been seen before it.
    reused: Tokens,
    /// When it was placed. Its deepest mark is moved on to when it ended.
    used: Seconds,
    stake: Stake,
}

/// What a prompt has in common with those before it. Invariant: `common <= reused`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Recurrence {
    /// The tokens that a cache without limit would have.
    pub reused: Tokens,
    /// The first of those, which other conversations have used since, as they do a system prompt.
    pub common: Tokens,
    /// How long the rest of them lay unused.
    pub idle: Seconds,
    /// Whether it builds on what the last prompt along its path added, as the next turn of a conversation does.
    pub is_turn: bool,
}

impl Recurrence {
    /// The tokens at the prompt's start that are not its conversation's own.
    pub(super) fn shared(self) -> Tokens {
        if self.is_turn { self.common } else { self.reused }
    }
}

/// What [`History::record`] has found and done.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Recorded {
    pub recurrence: Recurrence,
    /// The key of the prompt's deepest mark.
    pub mark: Option<u64>,
    /// The prompt's stake in its endpoint's cache, and that of the turn which it supersedes.
    pub stake: Option<Stake>,
    pub superseded: Option<Stake>,
}

#[derive(Debug)]
pub(super) struct History(LruCache<u64, Mark>);

impl Default for History {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl History {
    /// The prompt, which `arrived` a while ago, goes to `endpoint` now. An index has matched `known` tokens of it.
    pub(super) fn record(
        &mut self,
        now: Seconds,
        arrived: Seconds,
        prompt: &Prompt,
        known: Tokens,
        endpoint: EndpointId,
    ) -> Recorded {
        let (mut recurrence, last) = self.find(prompt);
        recurrence.reused = recurrence.reused.max(known).min(prompt.tokens());
        recurrence.idle = last.map_or(0.0, |last| (arrived - last.used).max(0.0));
        recurrence.is_turn = last.is_some_and(|last| recurrence.reused > last.reused);
        let Some(end) = prompt.blocks[..prompt.whole_blocks].last() else {
            return Recorded { recurrence, ..Recorded::default() };
        };
        let stake = Stake { endpoint, tokens: prompt.tokens() - recurrence.shared(), since: now };
        let mark = Mark { end: end.end, end_key: end.key, reused: recurrence.reused, used: now, stake };
        let mut deepest = None;
        for (_, key) in points(prompt) {
            self.0.put(key, mark);
            deepest = Some(key);
        }
        let superseded = last.filter(|_| recurrence.is_turn).map(|last| last.stake);
        Recorded { recurrence, mark: deepest, stake: Some(stake), superseded }
    }

    /// The prompt that left `mark` has ended, and its conversation is idle from now on.
    pub(super) fn release(&mut self, now: Seconds, mark: u64) {
        if let Some(mark) = self.0.peek_mut(&mark) {
            mark.used = now;
        }
    }

    pub(super) fn trim(&mut self, endpoints: usize) {
        while self.0.len() > MARKS + MARKS_PER_ENDPOINT * endpoints {
            self.0.pop_lru();
        }
    }

    /// The lengths of the prompt's recurrence, and the deepest mark on its path.
    fn find(&self, prompt: &Prompt) -> (Recurrence, Option<Mark>) {
        let mut found = points(prompt).filter_map(|(depth, key)| Some((depth, *self.0.peek(&key)?)));
        let Some((mut depth, mut last)) = found.next() else { return Default::default() };
        let mut common = 0;
        for (deeper, mark) in found {
            if mark.end_key != last.end_key {
                common = depth;
            }
            (depth, last) = (deeper, mark);
        }
        let reused = if prompt.key_at(last.end) == Some(last.end_key) { last.end.max(depth) } else { depth };
        (Recurrence { reused, common, ..Recurrence::default() }, Some(last))
    }
}

/// The depth and the key of each of a prompt's marks, shallowest first.
fn points(prompt: &Prompt) -> impl Iterator<Item = (Tokens, u64)> {
    let blocks = &prompt.blocks[..prompt.whole_blocks];
    let next = |&depth: &Tokens| depth.checked_add(depth / if depth.is_power_of_two() { 2 } else { 3 });
    let mut passed = 0;
    successors(Some(FIRST_MARK), next)
        .map_while(move |depth| blocks.get(blocks.partition_point(|block| block.end < depth)))
        .filter(move |block| std::mem::replace(&mut passed, block.end) < block.end)
        .map(|block| (block.end, block.key))
}
