//! The prefix trie: finding, holding and publishing a sequence's blocks.
//!
//! A node is a full block, found by a hash that covers its whole path, so edges need no storage. Whoever holds a node
//! holds all its ancestors and releases them after it. The node that is evicted first is therefore always a leaf:
//! eviction never strands a subtree, and no handle can go stale. The other groups' blocks have their node's hash, and
//! come and go by themselves.

use std::mem::{replace, take};

use crate::groups::CacheGroup::{self, Full, Recurrent, Sliding};
use crate::groups::{CacheShape, PerGroup};
use crate::hash::{BlockHash, Chain};
use crate::observer::Observer;
use crate::pool::{BlockCounts, BlockId, Discard, Pool};
use crate::table::{BlockTable, Demand};
use crate::worth::Appraiser;

pub struct BlockTrie {
    pub(crate) pool: Pool,
    pub(crate) appraiser: Appraiser,
}

impl BlockTrie {
    /// The groups share `bytes` of memory, and `discard` is how it passes from one to another.
    pub fn new(shape: CacheShape, bytes: usize, discard: Discard) -> Self {
        Self { appraiser: Appraiser::new(&shape), pool: Pool::new(shape, bytes, discard) }
    }

    pub fn shape(&self) -> &CacheShape {
        &self.pool.shape
    }

    /// The observer hears of changes from now on.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        self.pool.observer = Some(observer);
    }

    pub fn counts(&self) -> BlockCounts {
        self.pool.counts()
    }

    pub fn has(&self, group: CacheGroup, name: &BlockHash) -> bool {
        self.pool.find(group, name).is_some()
    }

    /// As [`Self::has`], less the blocks that the current step is still filling.
    pub fn has_filled(&self, group: CacheGroup, name: &BlockHash) -> bool {
        self.pool.find_filled(group, name).is_some()
    }

    /// How many nodes of `prefix` the trie has, counted from the start. Changes nothing.
    pub fn matched(&self, prefix: &[BlockHash]) -> usize {
        prefix.partition_point(|name| self.has(Full, name))
    }

    /// How many blocks of `prefix` need no computing: the most after which every group has what it needs.
    pub fn resumable(&self, prefix: &[BlockHash], whole: bool) -> usize {
        self.shape().deepest_resumable(0..self.matched(prefix), whole, |group, index| self.has(group, &prefix[index]))
    }

    /// Evicts every block that nobody holds. Returns whether that has left the trie empty.
    pub fn reset(&mut self) -> bool {
        self.pool.evict_all();
        self.counts().active == 0
    }

    /// Makes what the trie has of a closed chain the last to be evicted.
    pub fn touch(&mut self, chain: &[BlockHash]) {
        let mut table = BlockTable::default();
        self.reserve(&mut table, chain, Demand { whole: true, ..Demand::up_to(0) });
        self.release(&mut table);
    }

    /// Gives a table the blocks that `demand` needs, skipping as much of `prefix` as can be resumed from. Matched
    /// blocks replace the table's own unfinished ones; the rest are free blocks, or else evicted ones.
    ///
    /// Returns how many leading blocks of the table are now complete, or `None`, with nothing changed, if the pool
    /// is short.
    pub fn reserve(&mut self, table: &mut BlockTable, prefix: &[BlockHash], demand: Demand) -> Option<usize> {
        let (shape, pool) = (self.pool.shape, &self.pool);
        let unseen = prefix.get(table.shared..).unwrap_or_default();
        let nodes = table.shared + unseen.iter().take_while(|name| self.has(Full, name)).count();
        let has = |group, index: usize| self.has(group, &prefix[index]);
        let complete = shape.deepest_resumable(table.shared..nodes, demand.whole, has);
        let jumps = complete > table.shared;

        let ranges = PerGroup::from_fn(|group| match shape.needed(group, complete, demand.whole) {
            needed if jumps => needed.start.max(table.shared).min(needed.end)..needed.end,
            _ => 0..0,
        });
        let found = |group, index: usize| pool.find(group, &prefix[index]).expect("it was just found");
        let matched =
            PerGroup::from_fn(|group| ranges[group].clone().map(|index| found(group, index)).collect::<Vec<_>>());
        let missing = PerGroup::from_fn(|group| match group {
            _ if !shape.has(group) => 0,
            Recurrent => usize::from(table.next_state().is_none() && (jumps || !self.owns_state(table))),
            Full | Sliding => {
                demand.blocks(group, complete, shape.block_size).saturating_sub(complete.max(table.blocks[group].len()))
            }
        });
        let (mut cost, mut available) = (0, pool.available());
        for group in CacheGroup::ALL {
            let replaced = if group == Recurrent {
                0
            } else {
                complete.min(table.blocks[group].len()).saturating_sub(table.shared)
            };
            available += replaced * shape.block_bytes[group];
            cost += missing[group] * shape.block_bytes[group];
            cost += matched[group].iter().map(|&id| pool.cost_of_holding(group, id)).sum::<usize>();
        }
        if cost > available {
            return None;
        }

        table.whole |= demand.whole;
        if jumps {
            self.jump(table, complete, &matched);
        }
        for group in CacheGroup::ALL {
            let new = (0..missing[group]).map(|_| self.pool.allocate(group).expect("the bytes were counted"));
            table.blocks[group].extend(new);
        }
        if let Some(state) = table.state.filter(|_| table.next_state().is_none()) {
            self.pool.hold(Recurrent, state);
            table.blocks[Recurrent].push(state);
        }
        Some(complete)
    }

    /// Whether a table may overwrite its recurrent state.
    fn owns_state(&self, table: &BlockTable) -> bool {
        table.state.is_some_and(|state| self.pool.is_private(Recurrent, state))
    }

    /// Moves a table on to where `matched` ends in each group, after `complete` blocks.
    fn jump(&mut self, table: &mut BlockTable, complete: usize, matched: &PerGroup<Vec<BlockId>>) {
        CacheGroup::ALL.into_iter().for_each(|group| matched[group].iter().for_each(|&id| self.pool.hold(group, id)));
        let window_start = complete - matched[Sliding].len();
        if window_start > table.shared {
            self.release_sliding(table, table.shared);
        }
        for group in self.pool.shape.attention_groups() {
            let blocks = &mut table.blocks[group];
            let stale = std::iter::repeat_n(0, complete - matched[group].len() - table.shared);
            let own = blocks.splice(table.shared..complete.min(blocks.len()), stale.chain(matched[group].clone()));
            own.for_each(|id| self.pool.release(group, id));
        }
        if window_start > table.shared && self.pool.shape.has(Sliding) {
            table.window_start = window_start;
        }
        table.shared = complete;
        let state = matched[Recurrent].first().copied();
        self.pass_boundary(table, complete, state);
        replace(&mut table.state, state).into_iter().for_each(|old| self.pool.release(Recurrent, old));
    }

    /// Gives up the sliding blocks that a sequence with `computed` tokens has left behind. Those that a checkpoint at its
    /// last block boundary needs are kept.
    pub fn slide(&mut self, table: &mut BlockTable, computed: usize) {
        let shape = self.shape();
        self.release_sliding(table, shape.needed(Sliding, computed / shape.block_size, false).start);
    }

    fn release_sliding(&mut self, table: &mut BlockTable, end: usize) {
        let indexes = table.window_start..end.min(table.sliding().len());
        table.window_start = table.window_start.max(indexes.end);
        let blocks = indexes.map(|index| (index, table.blocks[Sliding][index]));
        self.release_windows(&table.blocks[Full][..table.shared], table.whole, blocks);
    }

    /// Offers the table's first `len` blocks to other sequences, *before* the step that fills the last of
    /// them has run. Follow the step with [`Self::settle`] or [`Self::withdraw`].
    pub fn publish(&mut self, table: &mut BlockTable, chain: &Chain, len: usize) {
        for (index, &name) in chain.hashes()[..len].iter().enumerate().skip(table.shared) {
            table.unsettled.get_or_insert(index);
            table.shared = index + 1;
            for group in self.pool.shape.attention_groups() {
                self.pool.block_mut(group, table.blocks[group][index]).is_filling = true;
                let first = self.pool.name(group, table.blocks[group][index], name, chain.describe(index));
                table.duplicates.extend(first.map(|first| (group, index, first)));
            }
        }
    }

    /// The step succeeded. Trades each duplicate for the trie's own block, which holds the same bits.
    pub fn settle(&mut self, table: &mut BlockTable) {
        let published = table.unsettled.take().unwrap_or(table.shared)..table.shared;
        for group in self.pool.shape.attention_groups() {
            published
                .clone()
                .for_each(|index| self.pool.block_mut(group, table.blocks[group][index]).is_filling = false);
        }
        for (group, index, first) in table.duplicates.drain(..) {
            self.pool.release(group, replace(&mut table.blocks[group][index], first));
        }
    }

    /// The step failed. Takes back what each of its tables published for it, and releases them. They must come
    /// together, since each may hold blocks that another published.
    pub fn withdraw(&mut self, tables: Vec<BlockTable>) {
        for table in &tables {
            let published = table.unsettled.unwrap_or(table.shared)..table.shared;
            for group in self.pool.shape.attention_groups() {
                table.blocks[group][published.clone()].iter().for_each(|&id| self.pool.unname(group, id));
            }
        }
        for mut table in tables {
            self.settle(&mut table);
            self.release(&mut table);
        }
    }

    /// Empties a settled table. Its complete blocks stay cached, and tails will be evicted before heads.
    pub fn release(&mut self, table: &mut BlockTable) {
        assert!(table.unsettled.is_none(), "the table's step has not ended");
        self.release_sliding(table, usize::MAX);
        let BlockTable { blocks, shared, state, boundary, .. } = take(table);
        let states = blocks[Recurrent].iter().copied().chain(state).chain(boundary.and_then(|boundary| boundary.state));
        states.for_each(|id| self.pool.release(Recurrent, id));
        self.release_nodes(&blocks[Full], shared);
    }

    /// Releases a path from its end, of which the first `shared` blocks are nodes.
    pub(crate) fn release_nodes(&mut self, path: &[BlockId], shared: usize) {
        let worth = self.appraiser.prefix(shared);
        for &id in path.iter().rev() {
            self.pool.block_mut(Full, id).worth = worth;
            self.pool.release(Full, id);
        }
    }
}
