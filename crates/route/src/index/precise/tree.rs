//! The blocks that one worker holds, as runs of consecutive blocks.
//!
//! A block joins its parent's run if the parent is the last there, and otherwise starts a run. Runs are never split:
//!
//! ```text
//! stored A B C D      1: A B C D
//! stored X Y after B  1: A B C D    2: X Y
//! ```
//!
//! A match costs one binary search for each run on its path. An event's cost is cache misses in the table of hashes, so
//! blocks enter the table together, which overlaps the misses, and leave without touching it.

use hashbrown::HashMap;
use slab::Slab;

use super::keys::shared_keys;

/// A worker that reports more blocks is not reporting its evictions, and the index starts again.
pub(super) const MAX_BLOCKS: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Device,
    /// Host memory.
    Offloaded,
    /// A disk, or any other medium.
    Storage,
}

const TIERS: usize = 3;

/// Where a block is in the tree. It is valid until the next removal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    run: u32,
    offset: u32,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    key: u64,
    /// The worker's hash of it, unless it is `presumed`.
    hash: u64,
    /// Whether it was stored unseen, and is known of only because a later block was.
    presumed: bool,
    /// Its copies in each [`Tier`]. vLLM can hold the same block several times, and reports each copy.
    copies: [u16; TIERS],
}

impl Block {
    fn goes_by(&self, hash: u64) -> bool {
        self.hash == hash && !self.presumed
    }

    fn is_hole(&self) -> bool {
        self.copies == [0; TIERS]
    }
}

/// Invariant: between events, it ends in a block that is held. A removed block before that stays as a hole, so that
/// storing it again brings back what follows.
#[derive(Debug, Default)]
struct Run {
    blocks: Vec<Block>,
    holes: usize,
}

impl Run {
    /// Leaves a hole that goes by no hash.
    fn forget(&mut self, offset: u32) -> &mut Block {
        let block = &mut self.blocks[offset as usize];
        self.holes += usize::from(!block.is_hole());
        (block.presumed, block.copies) = (true, [0; TIERS]);
        block
    }
}

#[derive(Debug, Default)]
pub(super) struct Tree {
    runs: Slab<Run>,
    /// Runs, by the key of their first block.
    heads: HashMap<u64, u32>,
    /// It also has entries of blocks that have gone, until it is full.
    by_hash: HashMap<u64, Place>,
    /// Named, and not yet in `by_hash`.
    unlisted: Vec<(u64, Place)>,
    len: usize,
    /// Whether any block has been reported in a tier other than the device.
    pub has_tiers: bool,
}

impl Tree {
    /// Holes count too.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn find(&self, hash: u64) -> Option<Place> {
        self.by_hash.get(&hash).copied().filter(|&place| self.is_at(hash, place))
    }

    pub(super) fn key(&self, place: Place) -> u64 {
        self.block(place).key
    }

    pub(super) fn holds(&self, place: Place, tier: Tier) -> bool {
        self.block(place).copies[tier as usize] > 0
    }

    /// How many of the first `keys` are held.
    pub(super) fn matched(&self, keys: &[u64]) -> usize {
        self.stretches(keys).map(<[Block]>::len).sum()
    }

    /// How many of the first `keys` are on the device.
    pub(super) fn on_device(&self, keys: &[u64]) -> usize {
        self.stretches(keys).flatten().take_while(|block| block.copies[Tier::Device as usize] > 0).count()
    }

    /// The worker's hash of each of the held blocks, where it is known.
    pub(super) fn path(&self, keys: &[u64]) -> Vec<Option<u64>> {
        self.stretches(keys).flatten().map(|block| (!block.presumed).then_some(block.hash)).collect()
    }

    /// The held blocks that match the start of `keys`, run by run.
    fn stretches(&self, mut keys: &[u64]) -> impl Iterator<Item = &[Block]> {
        std::iter::from_fn(move || {
            let Run { blocks, holes } = &self.runs[*self.heads.get(keys.first()?)? as usize];
            let shared =
                &blocks[..shared_keys(blocks.len().min(keys.len()), |offset| blocks[offset].key == keys[offset])];
            let hole = if *holes > 0 { shared.iter().position(Block::is_hole) } else { None };
            keys = if hole.is_some() { &[] } else { &keys[shared.len()..] };
            Some(&shared[..hole.unwrap_or(shared.len())])
        })
    }

    /// The block of `key` after `parent`, which is added as a hole if it is not there.
    pub(super) fn child(&mut self, parent: Option<Place>, key: u64) -> Place {
        let next = parent.map(|parent| Place { offset: parent.offset + 1, ..parent });
        let successor = next.and_then(|next| self.runs[next.run as usize].blocks.get(next.offset as usize));
        let place = match (next, successor, self.heads.get(&key)) {
            (Some(next), Some(successor), _) if successor.key == key => return next,
            (_, _, Some(&run)) => return Place { run, offset: 0 },
            (Some(next), None, None) => next,
            _ => {
                let run = self.runs.insert(Run::default()) as u32;
                self.heads.insert(key, run);
                Place { run, offset: 0 }
            }
        };
        let run = &mut self.runs[place.run as usize];
        run.blocks.push(Block { key, hash: 0, presumed: true, copies: [0; TIERS] });
        run.holes += 1;
        self.len += 1;
        place
    }

    /// The block forgets any other hash, and the copies that went by it. It is found after [`Self::list_names`].
    pub(super) fn name(&mut self, place: Place, hash: u64) {
        if self.block(place).goes_by(hash) {
            return;
        }
        let block = self.runs[place.run as usize].forget(place.offset);
        (block.hash, block.presumed) = (hash, false);
        self.unlisted.push((hash, place));
    }

    pub(super) fn list_names(&mut self) {
        let mut names = std::mem::take(&mut self.unlisted);
        if self.by_hash.len() + names.len() > self.by_hash.capacity() {
            names.clear();
            for (run, Run { blocks, .. }) in &self.runs {
                let named = (0..).zip(blocks).filter(|(_, block)| !block.presumed);
                names.extend(named.map(|(offset, block)| (block.hash, Place { run: run as u32, offset })));
            }
            self.by_hash.clear();
            self.by_hash.reserve(self.len + self.len / 2);
        }
        let displaced = Vec::from_iter(names.into_iter().filter_map(|(hash, place)| {
            self.by_hash.insert(hash, place).filter(|&earlier| earlier != place).map(|earlier| (hash, earlier))
        }));
        // No eviction could reach a block whose hash has gone to another.
        for (hash, place) in displaced {
            if self.is_at(hash, place) {
                self.runs[place.run as usize].forget(place.offset);
                self.trim(place.run);
            }
        }
    }

    pub(super) fn add_copy(&mut self, place: Place, tier: Tier) {
        self.has_tiers |= tier != Tier::Device;
        let run = &mut self.runs[place.run as usize];
        let block = &mut run.blocks[place.offset as usize];
        run.holes -= usize::from(block.is_hole());
        block.copies[tier as usize] = block.copies[tier as usize].saturating_add(1);
    }

    /// Returns whether any of the blocks was known.
    pub(super) fn remove_copies(&mut self, hashes: &[u64], tier: Tier) -> bool {
        let mut last = None::<Place>;
        for &hash in hashes {
            // Caches evict along a sequence: vLLM backwards, SGLang forwards.
            let beside = |step| {
                let place = last.map(|last| Place { offset: last.offset.wrapping_add_signed(step), ..last });
                place.filter(|&place| self.is_at(hash, place))
            };
            let Some(place) = beside(-1).or_else(|| beside(1)).or_else(|| self.find(hash)) else { continue };
            let run = &mut self.runs[place.run as usize];
            let block = &mut run.blocks[place.offset as usize];
            if let Some(left) = block.copies[tier as usize].checked_sub(1) {
                block.copies[tier as usize] = left;
                run.holes += usize::from(block.is_hole());
                self.trim(place.run);
            }
            last = Some(place);
        }
        last.is_some()
    }

    /// No event will remove a presumed block, so it goes with the last block that vouched for it.
    fn trim(&mut self, id: u32) {
        let run = &mut self.runs[id as usize];
        while let Some(block) = run.blocks.pop_if(|block| block.is_hole() || block.presumed) {
            run.holes -= usize::from(block.is_hole());
            self.len -= 1;
            if run.blocks.is_empty() {
                self.heads.remove(&block.key);
                self.runs.remove(id as usize);
                return;
            }
        }
        if run.blocks.len() < run.blocks.capacity() / 4 {
            run.blocks.shrink_to_fit();
        }
    }

    /// `place` may be out of date.
    fn is_at(&self, hash: u64, place: Place) -> bool {
        let block = self.runs.get(place.run as usize).and_then(|run| run.blocks.get(place.offset as usize));
        block.is_some_and(|block| block.goes_by(hash))
    }

    fn block(&self, place: Place) -> &Block {
        &self.runs[place.run as usize].blocks[place.offset as usize]
    }
}
