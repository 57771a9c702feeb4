//! Making checkpoints, and keeping the ones that are used. [`crate::worth`] says what they are.

use std::mem::take;

use crate::groups::CacheGroup::{Full, Recurrent, Sliding};
use crate::hash::{BlockHash, Chain};
use crate::pool::BlockId;
use crate::table::{BlockTable, Boundary};
use crate::trie::BlockTrie;
use crate::worth::Checkpoint;

/// A prompt that leaves the trie fewer than this many tokens after a checkpoint makes no fork: that checkpoint serves.
pub const FORK_TOKENS: usize = 32;

impl BlockTrie {
    /// One more block for the next step to leave a recurrent state in, if the pool has one.
    pub fn reserve_state(&mut self, table: &mut BlockTable) -> Option<BlockId> {
        self.pool.allocate(Recurrent).inspect(|&id| table.blocks[Recurrent].push(id))
    }

    /// After a step: the sequence goes on from `state`, and needs no other block that the step could write.
    pub fn continue_from(&mut self, table: &mut BlockTable, state: BlockId) {
        self.pool.hold(Recurrent, state);
        let unused = take(&mut table.blocks[Recurrent]).into_iter().chain(table.state.replace(state));
        unused.for_each(|id| self.pool.release(Recurrent, id));
    }

    /// Notes that a checkpoint could be made after the table's first `blocks` blocks, where the recurrent layers'
    /// state, if there are any, was `state`.
    pub fn pass_boundary(&mut self, table: &mut BlockTable, blocks: usize, state: Option<BlockId>) {
        state.into_iter().for_each(|id| self.pool.hold(Recurrent, id));
        let earlier = table.boundary.replace(Boundary { blocks, state });
        earlier.and_then(|earlier| earlier.state).into_iter().for_each(|id| self.pool.release(Recurrent, id));
    }

    /// Makes a checkpoint at a settled table's latest boundary.
    pub fn checkpoint(&mut self, table: &BlockTable, chain: &Chain, kind: Checkpoint) {
        let Some(Boundary { blocks, state }) = table.boundary.filter(|boundary| boundary.blocks <= table.shared) else {
            return;
        };
        let name = chain.hashes()[blocks - 1];
        let first = state.and_then(|id| self.pool.name(Recurrent, id, name, chain.describe(blocks - 1)));
        self.mark(&name, blocks, kind);
        first.into_iter().for_each(|id| self.pool.release(Recurrent, id));
    }

    /// Learns from a new request which checkpoint it needed, whether or not that one had been kept.
    pub fn note_request(&mut self, prefix: &[BlockHash]) {
        let matched = &prefix[..self.matched(prefix)];
        let mark = |name| self.pool.block(Full, self.pool.find(Full, name)?).mark;
        let marked = matched.iter().enumerate().rev().find_map(|(index, name)| Some((index + 1, mark(name)?)));
        if let Some((blocks, kind)) = marked {
            self.appraiser.needed(kind);
            let again = matches!(kind, Checkpoint::Resumed | Checkpoint::Fork);
            self.mark(&matched[blocks - 1], blocks, if again { Checkpoint::Fork } else { Checkpoint::Resumed });
        }
        let beyond = matched.len() - marked.map_or(0, |(blocks, _)| blocks);
        if beyond * self.shape().block_size >= FORK_TOKENS {
            self.mark(&matched[matched.len() - 1], matched.len(), Checkpoint::Fork);
        }
    }

    /// Records why there is a checkpoint after the node `name`, which is `blocks` deep. A fork stays one.
    pub(crate) fn mark(&mut self, name: &BlockHash, blocks: usize, kind: Checkpoint) {
        let Some(node) = self.pool.find(Full, name) else { return };
        let mark = &mut self.pool.block_mut(Full, node).mark;
        let kind = mark.filter(|&mark| mark == Checkpoint::Fork).unwrap_or(kind);
        if mark.replace(kind) != Some(kind) {
            self.appraiser.made(kind);
        }
        if let Some(state) = self.pool.find(Recurrent, name) {
            self.pool.block_mut(Recurrent, state).worth = self.appraiser.checkpoint(kind, blocks);
        }
    }

    /// Releases sliding blocks, given by ascending index along the path of `nodes`. Each is worth as much as the best
    /// checkpoint whose window holds it, or as the path if that is needed `whole`.
    pub(crate) fn release_windows(
        &mut self,
        nodes: &[BlockId],
        whole: bool,
        blocks: impl DoubleEndedIterator<Item = (usize, BlockId)> + Clone,
    ) {
        let (shape, Some((first, _))) = (*self.shape(), blocks.clone().next()) else { return };
        let window_at = |(index, &node): (usize, &BlockId)| {
            let worth = self.appraiser.checkpoint(self.pool.block(Full, node).mark?, index + 1);
            Some((shape.needed(Sliding, index + 1, false), worth))
        };
        let mut windows: Vec<_> = nodes.iter().enumerate().skip(first).filter_map(window_at).collect();
        windows.extend(whole.then(|| (0..nodes.len(), self.appraiser.prefix(nodes.len()))));
        for (index, id) in blocks.rev() {
            let worths = windows.iter().filter(|(window, _)| window.contains(&index)).map(|&(_, worth)| worth);
            self.pool.block_mut(Sliding, id).worth = worths.max().unwrap_or(0);
            self.pool.release(Sliding, id);
        }
    }
}
