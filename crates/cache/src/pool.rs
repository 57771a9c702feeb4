//! Reference counts and eviction order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use crate::hash::BlockHash;
use crate::observer::{Observer, Stored};

/// A slot of the KV storage.
pub type BlockId = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockCounts {
    /// Empty.
    pub free: usize,
    /// Held by at least one sequence.
    pub active: usize,
    /// Held by none, but still findable, until evicted.
    pub cached: usize,
}

#[derive(Default)]
struct Block {
    holders: u32,
    name: Option<BlockHash>,
    /// Whether the observer heard of that name.
    announced: bool,
    /// Its key in `Pool::cached` while it is there.
    released_at: u64,
}

pub(crate) struct Pool {
    capacity: usize,
    /// Grows as ids are first handed out.
    blocks: Vec<Block>,
    /// The lowest id goes first, which keeps the touched part of the storage small.
    free: BinaryHeap<Reverse<BlockId>>,
    cached: BTreeMap<u64, BlockId>,
    named: HashMap<BlockHash, BlockId>,
    clock: u64,
    pub(crate) observer: Option<Box<dyn Observer>>,
}

impl Pool {
    pub(crate) fn new(capacity: usize) -> Self {
        assert!(BlockId::try_from(capacity).is_ok(), "too many blocks");
        let (blocks, free, cached, named) = Default::default();
        Self { capacity, blocks, free, cached, named, clock: 0, observer: None }
    }

    pub(crate) fn counts(&self) -> BlockCounts {
        let (free, cached) = (self.capacity - self.blocks.len() + self.free.len(), self.cached.len());
        BlockCounts { free, cached, active: self.capacity - free - cached }
    }

    pub(crate) fn find(&self, name: &BlockHash) -> Option<BlockId> {
        self.named.get(name).copied()
    }

    pub(crate) fn holders(&self, id: BlockId) -> u32 {
        self.blocks[id as usize].holders
    }

    /// Takes a free block, or else evicts the one that has been cached longest. The caller holds it.
    pub(crate) fn allocate(&mut self) -> Option<BlockId> {
        let id = if let Some(Reverse(id)) = self.free.pop() {
            id
        } else if self.blocks.len() < self.capacity {
            self.blocks.push(Block::default());
            (self.blocks.len() - 1) as BlockId
        } else {
            self.cached.pop_first()?.1
        };
        self.unname(id);
        self.blocks[id as usize].holders = 1;
        Some(id)
    }

    /// Adds a holder to a block that is named or held.
    pub(crate) fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.cached.remove(&block.released_at);
        }
        block.holders += 1;
    }

    /// Removes a holder. Without any, a named block is cached and an unnamed one is free.
    pub(crate) fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        if block.holders > 0 {
        } else if block.name.is_some() {
            self.clock += 1;
            block.released_at = self.clock;
            self.cached.insert(self.clock, id);
        } else {
            self.free.push(Reverse(id));
        }
    }

    /// Makes a held block findable under a name that is not in use.
    pub(crate) fn name(&mut self, id: BlockId, name: BlockHash, news: Option<Stored<'_>>) {
        let block = &mut self.blocks[id as usize];
        (block.name, block.announced) = (Some(name), news.is_some());
        self.named.insert(name, id);
        self.observer.iter_mut().zip(news).for_each(|(observer, news)| observer.stored(news));
    }

    /// Makes a block that is not cached unfindable.
    pub(crate) fn unname(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        if let Some(name) = block.name.take() {
            self.named.remove(&name);
            self.observer.iter_mut().filter(|_| block.announced).for_each(|observer| observer.removed(name));
        }
    }
}
