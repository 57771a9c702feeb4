//! Reference counts, eviction order, and the division of memory among the cache groups.
//!
//! Eviction is GreedyDual: a released block expires at `floor + worth`, the earliest to expire goes first, and the floor
//! rises to it. When all blocks have the same worth, as in a model with full attention alone, that is least recently used.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use crate::groups::{CacheGroup, CacheShape, PerGroup};
use crate::hash::BlockHash;
use crate::observer::{Observer, Stored};
use crate::worth::{Checkpoint, Worth};

/// A slot in the storage of one cache group.
pub type BlockId = u32;

/// Gives a block's memory back to the system.
pub type Discard = Box<dyn Fn(CacheGroup, BlockId) + Send>;

/// The cache's memory, in units of [`CacheShape::kv_bytes`].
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
pub(crate) struct Block {
    holders: u32,
    name: Option<BlockHash>,
    /// Whether the observer heard of that name.
    announced: bool,
    /// Whether it has been published ahead of the step that fills it, and that step has yet to end.
    pub(crate) is_filling: bool,
    /// Its key in `Pool::cached` while it is there.
    expiry: Expiry,
    /// How far above the floor it expires when it is next released.
    pub(crate) worth: Worth,
    /// On a node of the trie: why a checkpoint was made at its end. The mark outlives the checkpoint.
    pub(crate) mark: Option<Checkpoint>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    level: u64,
    released_at: u64,
}

#[derive(Default)]
struct Arena {
    /// Grows as ids are first handed out.
    blocks: Vec<Block>,
    /// Unused blocks that still take memory. The lowest id goes first, which keeps the touched storage small.
    free: BinaryHeap<Reverse<BlockId>>,
    /// Unused blocks whose memory went to another group.
    discarded: Vec<BlockId>,
    named: HashMap<BlockHash, BlockId>,
}

pub(crate) struct Pool {
    pub(crate) shape: CacheShape,
    capacity: usize,
    active_bytes: usize,
    cached_bytes: usize,
    /// The bytes of the active, cached and free blocks.
    resident_bytes: usize,
    arenas: PerGroup<Arena>,
    cached: BTreeMap<Expiry, (CacheGroup, BlockId)>,
    floor: u64,
    clock: u64,
    discard: Discard,
    pub(crate) observer: Option<Box<dyn Observer>>,
}

impl Pool {
    pub(crate) fn new(shape: CacheShape, capacity: usize, discard: Discard) -> Self {
        let (active_bytes, cached_bytes, resident_bytes, arenas, cached, floor, clock, observer) = Default::default();
        Self {
            shape,
            capacity,
            active_bytes,
            cached_bytes,
            resident_bytes,
            arenas,
            cached,
            floor,
            clock,
            discard,
            observer,
        }
    }

    pub(crate) fn counts(&self) -> BlockCounts {
        let (unit, total) = (self.shape.kv_bytes(), self.capacity / self.shape.kv_bytes());
        let active = self.active_bytes.div_ceil(unit).min(total);
        let cached = (self.cached_bytes / unit).min(total - active);
        BlockCounts { free: total - active - cached, active, cached }
    }

    /// The bytes that are free or could be evicted.
    pub(crate) fn available(&self) -> usize {
        self.capacity - self.active_bytes
    }

    pub(crate) fn find(&self, group: CacheGroup, name: &BlockHash) -> Option<BlockId> {
        self.arenas[group].named.get(name).copied()
    }

    /// As [`Self::find`], for a block that can be read now.
    pub(crate) fn find_filled(&self, group: CacheGroup, name: &BlockHash) -> Option<BlockId> {
        self.find(group, name).filter(|&id| !self.block(group, id).is_filling)
    }

    pub(crate) fn block(&self, group: CacheGroup, id: BlockId) -> &Block {
        &self.arenas[group].blocks[id as usize]
    }

    pub(crate) fn block_mut(&mut self, group: CacheGroup, id: BlockId) -> &mut Block {
        &mut self.arenas[group].blocks[id as usize]
    }

    /// The available bytes that holding a named block would take.
    pub(crate) fn cost_of_holding(&self, group: CacheGroup, id: BlockId) -> usize {
        if self.block(group, id).holders == 0 { self.shape.block_bytes[group] } else { 0 }
    }

    /// Whether a block's one holder is all that can ever read it.
    pub(crate) fn is_private(&self, group: CacheGroup, id: BlockId) -> bool {
        let block = self.block(group, id);
        block.holders == 1 && block.name.is_none()
    }

    /// Takes an unused block, evicting as much as that needs. The caller holds it.
    pub(crate) fn allocate(&mut self, group: CacheGroup) -> Option<BlockId> {
        let bytes = Some(self.shape.block_bytes[group]).filter(|&bytes| bytes <= self.available())?;
        while self.cached_bytes + bytes > self.available() {
            self.evict();
        }
        let id = self.arenas[group].free.pop().map_or_else(|| self.grow(group), |Reverse(id)| id);
        *self.block_mut(group, id) = Block { holders: 1, ..Block::default() };
        self.active_bytes += bytes;
        Some(id)
    }

    /// Evicts every block that nobody holds.
    pub(crate) fn evict_all(&mut self) {
        while !self.cached.is_empty() {
            self.evict();
        }
    }

    fn evict(&mut self) {
        let (expiry, (group, id)) = self.cached.pop_first().expect("some bytes are cached");
        self.floor = self.floor.max(expiry.level);
        self.cached_bytes -= self.shape.block_bytes[group];
        self.unname(group, id);
        self.arenas[group].free.push(Reverse(id));
    }

    /// A block that takes no memory so far. The other groups' free blocks make way for it.
    fn grow(&mut self, group: CacheGroup) -> BlockId {
        self.resident_bytes += self.shape.block_bytes[group];
        for other in CacheGroup::ALL {
            while self.resident_bytes > self.capacity
                && let Some(Reverse(id)) = self.arenas[other].free.pop()
            {
                (self.discard)(other, id);
                self.arenas[other].discarded.push(id);
                self.resident_bytes -= self.shape.block_bytes[other];
            }
        }
        let Arena { blocks, discarded, .. } = &mut self.arenas[group];
        discarded.pop().unwrap_or_else(|| {
            blocks.push(Block::default());
            BlockId::try_from(blocks.len() - 1).expect("no memory holds that many blocks")
        })
    }

    /// Adds a holder to a block that is named or held.
    pub(crate) fn hold(&mut self, group: CacheGroup, id: BlockId) {
        let block = &mut self.arenas[group].blocks[id as usize];
        if block.holders == 0 {
            self.cached.remove(&block.expiry);
            self.cached_bytes -= self.shape.block_bytes[group];
            self.active_bytes += self.shape.block_bytes[group];
        }
        block.holders += 1;
    }

    /// Removes a holder. Without any, a named block is cached and an unnamed one is free.
    pub(crate) fn release(&mut self, group: CacheGroup, id: BlockId) {
        let block = &mut self.arenas[group].blocks[id as usize];
        // A node's expiry never comes earlier, so that it outlives its descendants on every branch.
        let least = if group == CacheGroup::Full { block.expiry.level } else { 0 };
        self.clock += 1;
        block.expiry = Expiry { level: least.max(self.floor + u64::from(block.worth)), released_at: self.clock };
        self.put_back(group, id);
    }

    /// As [`Self::release`], for a holder that has not used the block: it keeps its place in the order of eviction.
    pub(crate) fn put_back(&mut self, group: CacheGroup, id: BlockId) {
        let (arena, bytes) = (&mut self.arenas[group], self.shape.block_bytes[group]);
        let block = &mut arena.blocks[id as usize];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        self.active_bytes -= bytes;
        if block.name.is_some() {
            self.cached_bytes += bytes;
            self.cached.insert(block.expiry, (group, id));
        } else {
            arena.free.push(Reverse(id));
        }
    }

    /// Makes a held block findable. If another block has the name already, holds that one and returns it instead.
    pub(crate) fn name(
        &mut self,
        group: CacheGroup,
        id: BlockId,
        name: BlockHash,
        news: Option<Stored<'_>>,
    ) -> Option<BlockId> {
        if let Some(first) = self.find(group, &name) {
            self.hold(group, first);
            return Some(first);
        }
        let block = self.block_mut(group, id);
        (block.name, block.announced) = (Some(name), news.is_some());
        self.arenas[group].named.insert(name, id);
        self.observer.iter_mut().zip(news).for_each(|(observer, news)| observer.stored(group, news));
        None
    }

    /// Makes a block that is not cached unfindable.
    pub(crate) fn unname(&mut self, group: CacheGroup, id: BlockId) {
        let Arena { blocks, named, .. } = &mut self.arenas[group];
        let block = &mut blocks[id as usize];
        if let Some(name) = block.name.take() {
            named.remove(&name);
            self.observer.iter_mut().filter(|_| block.announced).for_each(|observer| observer.removed(group, name));
        }
    }
}
