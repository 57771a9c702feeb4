//! One engine's blocks, in every cache group.

use std::io;

use kvloom_cache::CacheGroup;
use kvloom_kernels::{Growth, KvCache, NotFinite, StateCache};

use super::CpuModel;
use crate::backend::{BlockMemory, Model};

/// Clones share the storage.
#[derive(Clone)]
pub(super) struct Memory {
    full: KvCache,
    sliding: KvCache,
    pub(super) states: StateCache,
}

impl Memory {
    /// Each group gets as many blocks as fit in `bytes`.
    pub(super) fn new(model: &CpuModel, block_size: usize, bytes: usize) -> io::Result<Self> {
        let shape = model.cache_shape(block_size);
        let several = shape.has(CacheGroup::Sliding) || shape.has(CacheGroup::Recurrent);
        let growth = if several { Growth::GrowsAndShrinks } else { Growth::Grows };
        let kv = |group| KvCache::new(model.kv_shape(group, block_size), shape.blocks_in(group, bytes), growth);
        let states = StateCache::new(model.weights.state_len, shape.blocks_in(CacheGroup::Recurrent, bytes))?;
        Ok(Self { full: kv(CacheGroup::Full)?, sliding: kv(CacheGroup::Sliding)?, states })
    }

    /// The storage of an attention group.
    pub(super) fn kv(&self, group: CacheGroup) -> &KvCache {
        if group == CacheGroup::Sliding { &self.sliding } else { &self.full }
    }
}

impl BlockMemory for Memory {
    fn content_bytes(&self, group: CacheGroup) -> usize {
        match group {
            CacheGroup::Recurrent => self.states.content_bytes(),
            _ => self.kv(group).shape().content_bytes(),
        }
    }

    fn read(&self, group: CacheGroup, block: u32, into: &mut [u8]) {
        match group {
            CacheGroup::Recurrent => self.states.read_block(block, into),
            _ => self.kv(group).read_block(block, into),
        }
    }

    fn write(&self, group: CacheGroup, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        match group {
            CacheGroup::Recurrent => self.states.write_block(block, from),
            _ => self.kv(group).write_block(block, from),
        }
    }

    fn discard(&self, group: CacheGroup, block: u32) {
        match group {
            CacheGroup::Recurrent => self.states.discard(block),
            _ => self.kv(group).discard(block),
        }
    }
}
