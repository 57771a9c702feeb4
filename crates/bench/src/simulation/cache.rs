//! A modelled worker's KV cache: running requests pin their blocks, and the rest go oldest first, tails before heads.

use hashbrown::HashMap;
use kvloom_route::Tokens;
use lru::LruCache;

/// A key that covers all that precedes the block too, and the block's own length.
pub(super) type Block = (u64, Tokens);

pub(super) struct Cache {
    capacity: Tokens,
    /// How many running requests use each.
    pins: HashMap<u64, u32>,
    pinned_tokens: Tokens,
    idle: LruCache<u64, Tokens>,
    idle_tokens: Tokens,
}

impl Cache {
    pub(super) fn new(capacity: Tokens) -> Self {
        Self { capacity, pins: HashMap::new(), pinned_tokens: 0, idle: LruCache::unbounded(), idle_tokens: 0 }
    }

    /// The share of it that running requests use.
    pub(super) fn usage(&self) -> f64 {
        self.pinned_tokens as f64 / self.capacity as f64
    }

    pub(super) fn matched(&self, blocks: &[Block]) -> Tokens {
        let held = blocks.iter().take_while(|(key, _)| self.pins.contains_key(key) || self.idle.contains(key));
        held.map(|(_, tokens)| tokens).sum()
    }

    /// Returns how many tokens were there already, or `None` if the running requests leave no room.
    pub(super) fn pin(&mut self, blocks: &[Block]) -> Option<Tokens> {
        let unpinned = blocks.iter().skip_while(|(key, _)| self.pins.contains_key(key));
        let pinned_tokens = self.pinned_tokens + unpinned.map(|(_, tokens)| tokens).sum::<Tokens>();
        let free = self.capacity.checked_sub(pinned_tokens)?;
        let matched = self.matched(blocks);
        for (key, _) in blocks {
            *self.pins.entry(*key).or_default() += 1;
            self.idle_tokens -= self.idle.pop(key).unwrap_or(0);
        }
        while self.idle_tokens > free {
            self.idle_tokens -= self.idle.pop_lru()?.1;
        }
        self.pinned_tokens = pinned_tokens;
        Some(matched)
    }

    /// Keeps as many of the first blocks as fit, as the newest.
    pub(super) fn store(&mut self, blocks: &[Block]) {
        for &(key, tokens) in blocks.iter().rev() {
            self.idle_tokens += tokens - self.idle.put(key, tokens).unwrap_or(0);
        }
        while self.idle_tokens > self.capacity
            && let Some((_, tokens)) = self.idle.pop_lru()
        {
            self.idle_tokens -= tokens;
        }
    }

    pub(super) fn unpin(&mut self, blocks: &[Block]) {
        for &(key, tokens) in blocks.iter().rev() {
            let pins = self.pins.get_mut(&key).expect("it was pinned");
            *pins -= 1;
            if *pins == 0 {
                self.pins.remove(&key);
                self.idle.put(key, tokens);
                self.pinned_tokens -= tokens;
                self.idle_tokens += tokens;
            }
        }
    }
}
