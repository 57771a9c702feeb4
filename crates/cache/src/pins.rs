//! Holding blocks of any group while they are copied in or out.

use crate::groups::CacheGroup::{self, Full, Recurrent, Sliding};
use crate::hash::{BlockHash, Chain};
use crate::pool::BlockId;
use crate::table::BlockTable;
use crate::trie::BlockTrie;
use crate::worth::Checkpoint;

/// A block of one chain.
#[derive(Clone, Copy, Debug)]
pub struct Pin {
    /// Its place in the chain. A recurrent state has that of the block which it follows.
    pub index: usize,
    pub group: CacheGroup,
    pub id: BlockId,
}

/// Some blocks of one chain, with every node up to the last of them. Give it to [`BlockTrie::unpin`] when done.
#[derive(Debug, Default)]
pub struct Pins {
    /// By index, and then by group.
    pins: Vec<Pin>,
    whole: bool,
    /// Whether holding them counts as a use, which puts off their eviction.
    is_use: bool,
}

impl Pins {
    pub fn as_slice(&self) -> &[Pin] {
        &self.pins
    }
}

impl BlockTrie {
    /// Holds a settled table's first blocks, one for each of `names`, and what resuming after them takes. With
    /// `earlier`, also whatever is cached for resuming before that. Blocks that the table has not published stay private.
    pub fn pin(&mut self, table: &BlockTable, names: &[BlockHash], earlier: bool) -> Pins {
        assert!(table.unsettled.is_none(), "the table's step has not ended");
        let (shape, mut pins) = (*self.shape(), Vec::new());
        for (index, name) in names.iter().enumerate() {
            for group in CacheGroup::ALL.into_iter().filter(|&group| shape.has(group)) {
                let wanted = earlier || shape.needed(group, names.len(), table.whole).contains(&index);
                let in_table = group == Full || (group == Sliding && index >= table.window_start);
                let id = if in_table { Some(table.blocks[group][index]) } else { self.pool.find(group, name) };
                pins.extend(id.filter(|_| wanted).map(|id| Pin { index, group, id }));
            }
        }
        pins.iter().for_each(|pin| self.pool.hold(pin.group, pin.id));
        Pins { pins, whole: table.whole, is_use: true }
    }

    /// Holds those of the blocks that resuming after `names` takes which can be read now. That does not put off
    /// their eviction, since their next use will be in the cache that they are copied to.
    pub fn pin_filled(&mut self, names: &[BlockHash], whole: bool) -> Pins {
        let (shape, mut pins) = (*self.shape(), Vec::new());
        let nodes = names.iter().take_while(|name| self.has_filled(Full, name)).count();
        for (index, name) in names.iter().enumerate() {
            for group in CacheGroup::ALL {
                let wanted =
                    shape.needed(group, if group == Full { nodes } else { names.len() }, whole).contains(&index);
                pins.extend(self.pool.find_filled(group, name).filter(|_| wanted).map(|id| Pin { index, group, id }));
            }
        }
        pins.iter().for_each(|pin| self.pool.hold(pin.group, pin.id));
        Pins { pins, whole, is_use: false }
    }

    /// Holds all that resuming after the first `blocks` blocks of `chain` takes, with empty blocks for what is not
    /// cached. Returns too where those are among the pins, or `None`, with nothing changed, if the pool is short.
    pub fn pin_for_import(&mut self, chain: &Chain, blocks: usize) -> Option<(Pins, Vec<usize>)> {
        let (shape, whole) = (*self.shape(), chain.is_whole());
        let parts = (0..blocks).flat_map(|index| CacheGroup::ALL.map(|group| (index, group)));
        let parts = parts.filter(|&(index, group)| shape.needed(group, blocks, whole).contains(&index));
        let parts: Vec<_> =
            parts.map(|(index, group)| (index, group, self.pool.find(group, &chain.hashes()[index]))).collect();
        let cost = |&(_, group, id): &(_, _, Option<BlockId>)| {
            id.map_or(shape.block_bytes[group], |id| self.pool.cost_of_holding(group, id))
        };
        if parts.iter().map(cost).sum::<usize>() > self.pool.available() {
            return None;
        }
        parts.iter().for_each(|&(_, group, id)| id.into_iter().for_each(|id| self.pool.hold(group, id)));
        let empty = (0..parts.len()).filter(|&part| parts[part].2.is_none()).collect();
        let pins = parts.into_iter().map(|(index, group, id)| Pin {
            index,
            group,
            id: id.or_else(|| self.pool.allocate(group)).expect("the bytes were counted"),
        });
        Some((Pins { pins: pins.collect(), whole, is_use: true }, empty))
    }

    /// Publishes the block at `place` among the pins, which has been filled. Nodes must come in order.
    pub fn publish_pin(&mut self, pins: &mut Pins, place: usize, chain: &Chain) {
        let last = pins.pins[pins.pins.len() - 1].index;
        let Pin { index, group, id } = &mut pins.pins[place];
        let name = chain.hashes()[*index];
        if let Some(first) = self.pool.name(*group, *id, name, chain.describe(*index)) {
            self.pool.release(*group, std::mem::replace(id, first));
        }
        if *index == last {
            self.mark(&name, last + 1, Checkpoint::ReplyEnd);
        }
    }

    pub fn unpin(&mut self, Pins { pins, whole, is_use }: Pins) {
        if !is_use {
            return pins.iter().for_each(|pin| self.pool.put_back(pin.group, pin.id));
        }
        let of = |group| pins.iter().filter(move |pin| pin.group == group);
        let nodes: Vec<_> = of(Full).map(|pin| pin.id).collect();
        of(Recurrent).for_each(|pin| self.pool.release(Recurrent, pin.id));
        self.release_windows(&nodes, whole, of(Sliding).map(|pin| (pin.index, pin.id)));
        self.release_nodes(&nodes, nodes.len());
    }
}
