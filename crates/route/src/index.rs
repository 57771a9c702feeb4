//! The approximate prefix index: what one endpoint probably holds, judged by what it was sent.

use lru::LruCache;

use crate::{Prompt, Tokens};

/// What the index publishes about one request on one endpoint. Nothing else reads the index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixMatch {
    /// Tokens that the endpoint holds, contiguous from the prompt's start.
    pub matched: Tokens,
    pub total: Tokens,
    /// Earlier prompts that went their own way from the end of the match. None has if the request is the next
    /// turn of a conversation; many have if all that it matches is a system prompt.
    pub branches: u32,
}

impl PrefixMatch {
    pub fn uncached(self) -> Tokens {
        self.total - self.matched
    }
}

#[derive(Debug)]
struct Entry {
    tokens: Tokens,
    branches: u32,
}

/// Invariant: a block was used more recently than every block that follows it in a prompt. So eviction takes
/// tails before heads, and the blocks held of any prompt are a prefix of it.
#[derive(Debug)]
pub(crate) struct PrefixIndex {
    entries: LruCache<u64, Entry>,
    tokens: Tokens,
    capacity: Tokens,
}

impl PrefixIndex {
    pub(crate) fn new(capacity: Tokens) -> Self {
        Self { entries: LruCache::unbounded(), tokens: 0, capacity }
    }

    /// Takes time logarithmic in the prompt's length, and leaves recency alone.
    pub(crate) fn lookup(&self, prompt: &Prompt) -> PrefixMatch {
        let last = prompt.blocks[..self.held_blocks(prompt)].last();
        PrefixMatch {
            matched: last.map_or(0, |block| block.end),
            total: prompt.tokens(),
            branches: last.and_then(|block| self.entries.peek(&block.key)).map_or(0, |entry| entry.branches),
        }
    }

    /// Records that the endpoint was sent `prompt`.
    pub(crate) fn insert(&mut self, prompt: &Prompt) {
        let held = self.held_blocks(prompt);
        let fitting = prompt.blocks.partition_point(|block| block.end <= self.capacity);
        for (position, block) in prompt.blocks[..fitting].iter().enumerate().rev() {
            let next = position + 1;
            let entry = self.entries.get_or_insert_mut(block.key, || {
                self.tokens += block.tokens;
                // A partial last block is no branch: a continuation of this very prompt replaces it.
                Entry { tokens: block.tokens, branches: u32::from(next < prompt.whole_blocks) }
            });
            if next == held && next < prompt.blocks.len() {
                entry.branches = entry.branches.saturating_add(1);
            }
        }
        while self.tokens > self.capacity
            && let Some((_, evicted)) = self.entries.pop_lru()
        {
            self.tokens -= evicted.tokens;
        }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }

    pub(crate) fn tokens(&self) -> Tokens {
        self.tokens
    }

    fn held_blocks(&self, prompt: &Prompt) -> usize {
        prompt.blocks.partition_point(|block| self.entries.contains(&block.key))
    }
}
