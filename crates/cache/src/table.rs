//! The blocks that one sequence holds.

use crate::groups::{CacheGroup, PerGroup};
use crate::pool::BlockId;

/// Give it to [`crate::BlockTrie::release`] when done.
#[derive(Debug, Default)]
pub struct BlockTable {
    /// In the attention groups, the blocks by position. In the recurrent group, those that the next step may write.
    pub(crate) blocks: PerGroup<Vec<BlockId>>,
    /// The sliding blocks before this index are no longer held.
    pub(crate) window_start: usize,
    /// Whether it has been reserved with [`Demand::whole`].
    pub(crate) whole: bool,
    /// How many of the first blocks are in the trie, and so are never written again after the current step.
    pub(crate) shared: usize,
    /// Where the blocks that the current step is filling start, if it fills any.
    pub(crate) unsettled: Option<usize>,
    /// Blocks that the current step is filling although the trie has them: the index, and the trie's block.
    pub(crate) duplicates: Vec<(CacheGroup, usize, BlockId)>,
    /// The recurrent state after the last token computed.
    pub(crate) state: Option<BlockId>,
    /// The latest end of a block at which a checkpoint could be made.
    pub(crate) boundary: Option<Boundary>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Boundary {
    pub(crate) blocks: usize,
    /// The recurrent state there, which the table holds.
    pub(crate) state: Option<BlockId>,
}

/// What a sequence needs blocks for.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// The tokens that need KV.
    pub tokens: usize,
    /// The tokens that it has computed.
    pub computed: usize,
    /// The most that its next step computes. Sliding blocks are found for no more.
    pub step: usize,
    /// Whether it needs the sliding blocks of all its tokens, as a closed chain does.
    pub whole: bool,
}

impl Demand {
    /// For computing up to position `tokens` in one step.
    pub fn up_to(tokens: usize) -> Self {
        Self { tokens, computed: 0, step: tokens, whole: false }
    }

    /// The blocks that it takes in an attention group, if the first `complete` need no computing.
    pub(crate) fn blocks(self, group: CacheGroup, complete: usize, block_size: usize) -> usize {
        let step_end = self.computed.max(complete * block_size) + self.step;
        if group == CacheGroup::Full || self.whole { self.tokens } else { self.tokens.min(step_end) }
            .div_ceil(block_size)
    }
}

impl BlockTable {
    /// The trie's nodes and the blocks that will follow them.
    pub fn full(&self) -> &[BlockId] {
        &self.blocks[CacheGroup::Full]
    }

    /// Entries behind the window are stale.
    pub fn sliding(&self) -> &[BlockId] {
        &self.blocks[CacheGroup::Sliding]
    }

    /// The recurrent state after the last token computed.
    pub fn state(&self) -> Option<BlockId> {
        self.state
    }

    /// Where the next step leaves its last recurrent state: in place, unless the current one must be kept.
    pub fn next_state(&self) -> Option<BlockId> {
        self.blocks[CacheGroup::Recurrent].first().copied()
    }
}
