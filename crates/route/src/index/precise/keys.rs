//! Names for prefixes of token ids, which requests and events both arrive at. An engine's own hashes cannot serve:
//! they depend on its version, its settings and its seed.

use std::sync::{Arc, Mutex, PoisonError};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Tokens;

/// What a prompt's KV depends on beside its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope(pub(super) u64);

impl Scope {
    /// `adapter` is the name of a LoRA, and `None` for the base model.
    pub fn new(adapter: Option<&str>, cache_salt: Option<&str>) -> Self {
        let [adapter, salt] = [adapter, cache_salt].map(|text| text.unwrap_or_default().as_bytes());
        Self(xxh3_64_with_seed(salt, xxh3_64(adapter)))
    }
}

/// The key of the block of `tokens` that follows the key `parent`.
pub(super) fn child_key(parent: u64, tokens: &[u32]) -> u64 {
    // The long hash does not wait for the parent's, so those of several blocks overlap in the processor.
    xxh3_64_with_seed(&xxh3_64(bytemuck::cast_slice(tokens)).to_le_bytes(), parent)
}

/// How many of the first `limit` keys two chains share. They agree up to some point and never after.
pub(super) fn shared_keys(limit: usize, agree: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, limit);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if agree(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}

/// A request's prompt, as a worker would tokenize it.
#[derive(Debug)]
pub struct TokenPrompt {
    scope: Scope,
    pub(super) ids: Vec<u32>,
    /// The blocks' keys, for each size of block that has been asked for.
    chains: Mutex<Vec<(usize, Arc<[u64]>)>>,
}

impl TokenPrompt {
    pub fn new(scope: Scope, ids: Vec<u32>) -> Self {
        Self { scope, ids, chains: Mutex::default() }
    }

    pub fn scope(&self) -> Scope {
        self.scope
    }

    pub fn tokens(&self) -> Tokens {
        self.ids.len() as Tokens
    }

    /// The keys of the blocks that could come from a cache. The last token never does, since its logits are needed.
    pub(super) fn keys(&self, block_tokens: usize) -> Arc<[u64]> {
        let mut chains = self.chains.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, keys)) = chains.iter().find(|(size, _)| *size == block_tokens) {
            return keys.clone();
        }
        let mut key = self.scope.0;
        let blocks = self.ids[..self.ids.len().saturating_sub(1)].chunks_exact(block_tokens);
        let chain = blocks.map(|block| {
            key = child_key(key, block);
            key
        });
        let keys: Arc<[u64]> = chain.collect();
        chains.push((block_tokens, keys.clone()));
        keys
    }
}
