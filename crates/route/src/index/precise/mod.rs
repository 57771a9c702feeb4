//! The precise prefix index: what one endpoint holds, by its own account.
//!
//! It corrects the match of the approximate index, which goes on beside it and answers wherever this one cannot.

mod groups;
mod keys;
mod tree;

use std::sync::Arc;

pub use self::groups::GroupKind;
use self::groups::Groups;
pub use self::keys::{Scope, TokenPrompt};
use self::keys::{child_key, shared_keys};
pub use self::tree::Tier;
use self::tree::{MAX_BLOCKS, Place, Tree};
use crate::{PrefixMatch, Seconds, Tokens};

/// Assumed until an event says.
const DEFAULT_BLOCK_TOKENS: usize = 16;
/// How long after a reply its events may take.
const EVENT_DELAY: Seconds = 1.0;
/// How many of its first tokens place a stored block within a prompt, at least and at most.
const EVIDENCE: [usize; 2] = [16, 256];

/// A change in a worker's cache. Hashes are the worker's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CacheEvent {
    Stored(StoredBlocks),
    /// Known blocks have been copied to a tier.
    Copied(Vec<u64>, Tier),
    Removed(Vec<u64>, Tier),
    /// Blocks of a group of sliding or recurrent layers, which the worker numbers.
    StoredInGroup {
        group: u32,
        kind: GroupKind,
        hashes: Vec<u64>,
        tier: Tier,
    },
    RemovedFromGroup {
        group: u32,
        hashes: Vec<u64>,
        tier: Tier,
    },
    /// The cache is empty.
    Cleared,
    /// Events were missed, so anything may be in the cache.
    Lost,
}

/// Consecutive blocks of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredBlocks {
    pub parent: Option<u64>,
    /// Counts only without a parent.
    pub scope: Scope,
    pub hashes: Vec<u64>,
    /// The blocks' tokens, as many for each. If they cannot be shared out, the event is ignored.
    pub tokens: Vec<u32>,
    pub tier: Tier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// No events come from the endpoint.
    None,
    /// The endpoint may hold more than its events have shown.
    Partial,
    Complete,
}

/// A prompt that was sent, and whose blocks have yet to be reported.
#[derive(Debug)]
struct Promise {
    prompt: Arc<TokenPrompt>,
    due: Seconds,
}

#[derive(Debug)]
pub struct PreciseIndex {
    tree: Tree,
    groups: Groups,
    block_tokens: usize,
    coverage: Coverage,
    promises: Vec<Promise>,
    /// Whether the worker has a slower tier that its events may not tell of.
    has_silent_tier: bool,
}

impl Default for PreciseIndex {
    fn default() -> Self {
        let (tree, groups, promises) = Default::default();
        Self {
            tree,
            groups,
            block_tokens: DEFAULT_BLOCK_TOKENS,
            coverage: Coverage::None,
            promises,
            has_silent_tier: false,
        }
    }
}

impl PreciseIndex {
    /// The match in the worker's tokens. `guess` is that of the approximate index, in its own, and has no spans.
    pub fn lookup(&self, now: Seconds, prompt: &TokenPrompt, guess: PrefixMatch) -> PrefixMatch {
        let total = prompt.tokens();
        let scale = |tokens: Tokens| tokens.saturating_mul(total) / guess.total.max(1);
        let (guessed, seen) = (scale(guess.matched), scale(guess.matched + guess.evicted));
        let (coverage, offloaded) = (self.coverage(now), scale(guess.offloaded));
        if coverage == Coverage::None {
            return PrefixMatch { matched: guessed, offloaded, evicted: seen - guessed, total, ..guess };
        }
        let [known, on_device] = self.known_blocks(now, prompt).map(|blocks| (blocks * self.block_tokens) as Tokens);
        // Scaling and whole blocks make the two differ a little even when they mean the same.
        let exceeds = |tokens: Tokens| tokens > known + known / 8 + self.block_tokens as Tokens;
        let (matched, offloaded) = match coverage {
            Coverage::Partial if exceeds(guessed) => (guessed, offloaded.min(guessed - on_device)),
            _ if self.has_silent_tier && !self.tree.has_tiers && exceeds(guessed) => (guessed, guessed - known),
            _ => (known, known - on_device),
        };
        PrefixMatch { matched, offloaded, evicted: if exceeds(seen) { seen - matched } else { 0 }, total, ..guess }
    }

    /// Says whether the worker has a slower tier. Until an event names that, the approximate index answers for it.
    pub(crate) fn expect_tier(&mut self, has_tier: bool) {
        self.has_silent_tier = has_tier;
    }

    /// A prompt that was served and never reported shows that the events do not tell all.
    pub fn coverage(&self, now: Seconds) -> Coverage {
        if self.promises.iter().any(|promise| promise.due < now) { Coverage::Partial } else { self.coverage }
    }

    pub fn tokens(&self) -> Tokens {
        (self.tree.len() * self.block_tokens) as Tokens
    }

    pub fn apply(&mut self, event: &CacheEvent) {
        match event {
            CacheEvent::Stored(stored) => self.store(stored),
            CacheEvent::Copied(hashes, tier) => {
                for &hash in hashes {
                    self.tree.find(hash).inspect(|&place| self.tree.add_copy(place, *tier));
                }
            }
            CacheEvent::Removed(hashes, tier) => {
                // Caches evict their oldest first, so what was stored unseen has gone by now, or is in use and adopted.
                if self.tree.remove_copies(hashes, *tier) {
                    self.coverage = Coverage::Complete;
                }
            }
            CacheEvent::StoredInGroup { group, kind, hashes, tier } => self.groups.store(*group, *kind, hashes, *tier),
            CacheEvent::RemovedFromGroup { group, hashes, tier } => self.groups.remove(*group, hashes, *tier),
            CacheEvent::Cleared => {
                (self.tree, self.groups, self.coverage) = (Tree::default(), Groups::default(), Coverage::Complete)
            }
            CacheEvent::Lost => {
                (self.tree, self.groups, self.coverage) = (Tree::default(), Groups::default(), Coverage::Partial)
            }
        }
    }

    /// The endpoint was sent `prompt`, which counts as held at once, so that the rest of a burst follows it.
    pub fn sent(&mut self, now: Seconds, prompt: &Arc<TokenPrompt>) {
        self.coverage = self.coverage(now);
        self.promises.retain(|promise| promise.due >= now);
        if self.coverage != Coverage::None && !holds(&self.tree, self.block_tokens, prompt) {
            self.promises.push(Promise { prompt: prompt.clone(), due: Seconds::INFINITY });
        }
    }

    /// Follows each [`Self::sent`].
    pub fn ended(&mut self, now: Seconds, prompt: &Arc<TokenPrompt>, computed: bool) {
        let open = |promise: &Promise| promise.due.is_infinite() && Arc::ptr_eq(&promise.prompt, prompt);
        match self.promises.iter().position(open) {
            Some(position) if computed => self.promises[position].due = now + EVENT_DELAY,
            Some(position) => drop(self.promises.remove(position)),
            None => {}
        }
    }

    /// The blocks of a prompt that are held or promised, and those of them that need not be loaded from a slower tier.
    fn known_blocks(&self, now: Seconds, prompt: &TokenPrompt) -> [usize; 2] {
        let keys = prompt.keys(self.block_tokens);
        let promised = self.promises.iter().filter(|promise| promise.due >= now).map(|promise| {
            let theirs = promise.prompt.keys(self.block_tokens);
            shared_keys(keys.len().min(theirs.len()), |block| keys[block] == theirs[block])
        });
        let held = if self.groups.is_empty() {
            self.tree.matched(&keys)
        } else {
            self.groups.resumable(&self.tree.path(&keys), self.block_tokens)
        };
        let on_device = if self.tree.has_tiers { self.tree.on_device(&keys).min(held) } else { held };
        let promised = promised.max().unwrap_or(0);
        [held.max(promised), on_device.max(promised)]
    }

    fn store(&mut self, stored: &StoredBlocks) {
        let StoredBlocks { hashes, tokens, tier, .. } = stored;
        if tokens.is_empty() || !tokens.len().is_multiple_of(hashes.len()) || hashes.len() > MAX_BLOCKS {
            return;
        }
        if self.tree.len() + hashes.len() > MAX_BLOCKS || self.coverage == Coverage::None {
            (self.tree, self.coverage) = (Tree::default(), Coverage::Partial);
        }
        let block_tokens = tokens.len() / hashes.len();
        if self.tree.len() == 0 {
            self.block_tokens = block_tokens;
        } else if block_tokens != self.block_tokens {
            return;
        }
        let mut last = match stored.parent.map(|hash| self.tree.find(hash).or_else(|| self.adopt(hash, tokens))) {
            Some(None) => return,
            parent => parent.flatten(),
        };
        let mut key = last.map_or(stored.scope.0, |parent| self.tree.key(parent));
        // The rest follow the first by their keys, which is cheaper than asking for each by its hash.
        let mut known = self.tree.find(hashes[0]);
        for (&hash, block) in hashes.iter().zip(tokens.chunks_exact(block_tokens)) {
            let place = known.take().unwrap_or_else(|| self.tree.child(last, child_key(key, block)));
            self.tree.name(place, hash);
            // From the root on, a block that is held already is a cache hit being reported, and no second copy.
            if stored.parent.is_some() || !self.tree.holds(place, *tier) {
                self.tree.add_copy(place, *tier);
            }
            (last, key) = (Some(place), self.tree.key(place));
        }
        self.tree.list_names();
        self.promises.retain(|promise| !holds(&self.tree, block_tokens, &promise.prompt));
    }

    /// Finds out what precedes `tokens`, whose parent was stored unseen, from the prompt that they are part of.
    fn adopt(&mut self, parent: u64, tokens: &[u32]) -> Option<Place> {
        let (keys, depth) = self.promises.iter().find_map(|Promise { prompt, .. }| {
            let keys = prompt.keys(self.block_tokens);
            let follows = |&depth: &usize| {
                let rest = &prompt.ids[depth * self.block_tokens..];
                let evidence = rest.len().min(tokens.len()).min(EVIDENCE[1]);
                evidence >= EVIDENCE[0] && rest[..evidence] == tokens[..evidence]
            };
            let depth = (self.tree.matched(&keys).max(1)..=keys.len()).find(follows)?;
            Some((keys, depth))
        })?;
        let mut last = None;
        for (position, &key) in keys[..depth].iter().enumerate() {
            let place = self.tree.child(last, key);
            if position + 1 == depth {
                self.tree.name(place, parent);
            }
            if !self.tree.holds(place, Tier::Device) {
                self.tree.add_copy(place, Tier::Device);
            }
            last = Some(place);
        }
        last
    }
}

fn holds(tree: &Tree, block_tokens: usize, prompt: &TokenPrompt) -> bool {
    let keys = prompt.keys(block_tokens);
    tree.matched(&keys) == keys.len()
}
