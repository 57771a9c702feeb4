//! The prefix trie, and the tables through which sequences hold its blocks.
//!
//! A node is a full block, found by a hash that covers its whole path, so edges need no storage. Whoever holds a node
//! holds all its ancestors and releases them after it. The block that has been cached longest is therefore always a
//! leaf: eviction never strands a subtree, and no handle can go stale.

use std::mem::take;

use crate::hash::{BlockHash, Chain};
use crate::observer::Observer;
use crate::pool::{BlockCounts, BlockId, Pool};

/// The blocks that one sequence holds, in order of position. Give it to [`BlockTrie::release`] when done.
#[derive(Debug, Default)]
pub struct BlockTable {
    blocks: Vec<BlockId>,
    /// How many of the first blocks are trie nodes, and so are never written again after the current step.
    shared: usize,
    /// Where the nodes that the current step is filling start, if it fills any.
    unsettled: Option<usize>,
    /// Blocks that the current step is filling although the trie has their prefix: the index, and the trie's block.
    duplicates: Vec<(usize, BlockId)>,
}

impl BlockTable {
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }
}

pub struct BlockTrie {
    pool: Pool,
}

impl BlockTrie {
    pub fn new(blocks: usize) -> Self {
        Self { pool: Pool::new(blocks) }
    }

    /// The observer hears of changes from now on.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        self.pool.observer = Some(observer);
    }

    pub fn counts(&self) -> BlockCounts {
        self.pool.counts()
    }

    /// How many blocks of `prefix` the trie has, counted from the start. Changes nothing.
    pub fn matched(&self, prefix: &[BlockHash]) -> usize {
        prefix.iter().take_while(|name| self.pool.find(name).is_some()).count()
    }

    /// Makes what the trie has of `prefix` the last to be evicted.
    pub fn touch(&mut self, prefix: &[BlockHash]) {
        let mut table = BlockTable::default();
        self.reserve(&mut table, prefix, 0);
        self.release(&mut table);
    }

    /// Brings `table` to at least `len` blocks, taking as much of `prefix` from the trie as it has. Matched blocks
    /// replace the table's own unfinished ones; the rest are free blocks, or else evicted ones.
    ///
    /// Returns how many leading blocks of the table are now complete, or `None`, with nothing changed, if the pool
    /// cannot supply `len`.
    pub fn reserve(&mut self, table: &mut BlockTable, prefix: &[BlockHash], len: usize) -> Option<usize> {
        let unseen = prefix.get(table.shared..).unwrap_or_default();
        let matched: Vec<BlockId> = unseen.iter().map_while(|name| self.pool.find(name)).collect();
        let complete = table.shared + matched.len();
        let replaced = table.shared..complete.min(table.blocks.len());
        let revived = matched.iter().filter(|&&id| self.pool.holders(id) == 0).count();
        let missing = len.saturating_sub(complete.max(table.blocks.len()));
        let BlockCounts { free, cached, .. } = self.counts();
        if missing + revived > free + cached + replaced.len() {
            return None;
        }
        matched.iter().for_each(|&id| self.pool.hold(id));
        table.blocks.splice(replaced, matched).for_each(|own| self.pool.release(own));
        table.blocks.extend((0..missing).map(|_| self.pool.allocate().expect("the blocks were counted")));
        table.shared = complete;
        Some(complete)
    }

    /// Offers the table's first `len` blocks to other sequences, *before* the step that fills the last of
    /// them has run. Follow the step with [`Self::settle`] or [`Self::withdraw`].
    pub fn publish(&mut self, table: &mut BlockTable, chain: &Chain, len: usize) {
        for (index, name) in chain.hashes()[..len].iter().enumerate().skip(table.shared) {
            table.unsettled.get_or_insert(index);
            table.shared = index + 1;
            match self.pool.find(name) {
                None => self.pool.name(table.blocks[index], *name, chain.describe(index)),
                Some(first) => {
                    self.pool.hold(first);
                    table.duplicates.push((index, first));
                }
            }
        }
    }

    /// The step succeeded. Trades each duplicate for the trie's own block, which holds the same bits.
    pub fn settle(&mut self, table: &mut BlockTable) {
        table.unsettled = None;
        for (index, first) in table.duplicates.drain(..) {
            self.pool.release(std::mem::replace(&mut table.blocks[index], first));
        }
    }

    /// The step failed. Takes back what each of its tables published for it, and releases them. They must come
    /// together, since each may hold blocks that another published.
    pub fn withdraw(&mut self, tables: Vec<BlockTable>) {
        for table in &tables {
            let published = &table.blocks[table.unsettled.unwrap_or(table.shared)..table.shared];
            published.iter().for_each(|&id| self.pool.unname(id));
        }
        for mut table in tables {
            self.settle(&mut table);
            self.release(&mut table);
        }
    }

    /// A second hold on the first `len` blocks of a settled table. Blocks that it has not published stay private.
    pub fn share(&mut self, table: &BlockTable, len: usize) -> BlockTable {
        assert!(table.unsettled.is_none(), "the table's step has not ended");
        let blocks = table.blocks[..len].to_vec();
        blocks.iter().for_each(|&id| self.pool.hold(id));
        BlockTable { blocks, shared: len.min(table.shared), ..BlockTable::default() }
    }

    /// Empties a settled table. Its complete blocks stay cached, and tails will be evicted before heads.
    pub fn release(&mut self, table: &mut BlockTable) {
        assert!(table.unsettled.is_none(), "the table's step has not ended");
        take(table).blocks.into_iter().rev().for_each(|id| self.pool.release(id));
    }
}
