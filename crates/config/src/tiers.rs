//! Makes one index of a config's approximate producers, of which llm-d has one for each tier of a worker's cache.

use kvloom_route::TierSize;
use kvloom_route::profiles::PrefixBlocks;

use crate::CacheGuess;
use crate::plugin::Plugin;
use crate::plugins::{Declared, Plugins};

#[derive(Default)]
pub(crate) struct Tiers {
    /// The settings of the producer for the workers' memory.
    pub blocks: PrefixBlocks,
    pub cache: CacheGuess,
    /// That producer's name, if there are others.
    pub memory_producer: Option<String>,
    /// The largest size that the others are given.
    pub slower: Option<TierSize>,
}

impl Tiers {
    /// A config does not say which producer is for which tier. Memory's is the first that leaves its size to the workers'
    /// metrics, or else the smallest.
    pub(crate) fn of(plugins: &Plugins) -> Self {
        let producer = |one: &Declared| match one.plugin {
            Plugin::Approximate(blocks, cache) => Some((one.spec.name.clone(), blocks, cache)),
            _ => None,
        };
        let mut producers = Vec::from_iter(plugins.iter().filter_map(producer));
        producers.sort_by_key(|(.., cache)| (cache.is_fixed, cache.size.map(|size| size.tokens)));
        let Some(((name, blocks, cache), others)) = producers.split_first() else { return Self::default() };
        let largest = others.iter().filter_map(|(.., cache)| Some(cache.size?.tokens)).max();
        Self {
            blocks: *blocks,
            cache: *cache,
            memory_producer: (!others.is_empty()).then(|| name.clone()),
            slower: largest.map(|tokens| TierSize { tokens, persists: false }),
        }
    }
}
