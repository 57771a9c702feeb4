//! What a sequence keeps, by kind of layer.

use std::ops::{Index, IndexMut, Range};

/// The layers of a model that keep the same kind of thing for a sequence. Each group numbers its blocks from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CacheGroup {
    /// Full attention: the KV of every token.
    Full,
    /// Sliding-window attention: the KV of the latest tokens.
    Sliding,
    /// Convolutions and recurrences: one block holds their whole state after some prefix.
    Recurrent,
}

impl CacheGroup {
    pub const ALL: [Self; 3] = [Self::Full, Self::Sliding, Self::Recurrent];
}

/// One value for each [`CacheGroup`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerGroup<T>(pub [T; 3]);

impl<T> PerGroup<T> {
    pub fn from_fn(value: impl FnMut(CacheGroup) -> T) -> Self {
        Self(CacheGroup::ALL.map(value))
    }
}

impl<T> Index<CacheGroup> for PerGroup<T> {
    type Output = T;

    fn index(&self, group: CacheGroup) -> &T {
        &self.0[group as usize]
    }
}

impl<T> IndexMut<CacheGroup> for PerGroup<T> {
    fn index_mut(&mut self, group: CacheGroup) -> &mut T {
        &mut self.0[group as usize]
    }
}

/// The sizes of a model's cache groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    /// The tokens in a block of an attention group.
    pub block_size: usize,
    /// The memory that one block takes, or 0 if the model has no such layers. It is never 0 for [`CacheGroup::Full`],
    /// whose blocks are the trie's nodes even when they hold nothing.
    pub block_bytes: PerGroup<usize>,
    /// The most tokens that a sliding layer's query attends to, its own included.
    pub window: usize,
}

impl CacheShape {
    /// The shape of a model that has full attention alone.
    pub fn full(block_size: usize, block_bytes: usize) -> Self {
        Self { block_size, block_bytes: PerGroup([block_bytes, 0, 0]), window: 0 }
    }

    pub fn has(&self, group: CacheGroup) -> bool {
        self.block_bytes[group] > 0
    }

    /// The most blocks of `group` that fit in `bytes`.
    pub fn blocks_in(&self, group: CacheGroup, bytes: usize) -> usize {
        bytes.checked_div(self.block_bytes[group]).unwrap_or(0).min(u32::MAX as usize)
    }

    pub fn attention_groups(self) -> impl Iterator<Item = CacheGroup> {
        [CacheGroup::Full, CacheGroup::Sliding].into_iter().filter(move |&group| self.has(group))
    }

    /// The memory for the KV of one block of tokens, in all the layers that have any.
    pub fn kv_bytes(&self) -> usize {
        self.block_bytes[CacheGroup::Full] + self.block_bytes[CacheGroup::Sliding]
    }

    /// What resuming after a prefix takes besides the prefix's own nodes: 0 if all layers have full attention.
    pub fn checkpoint_bytes(&self) -> usize {
        let window = self.window.div_ceil(self.block_size) * self.block_bytes[CacheGroup::Sliding];
        window + self.block_bytes[CacheGroup::Recurrent]
    }

    /// The indexes of the blocks of `group` that resuming after `blocks` blocks takes. The index of a recurrent state is
    /// that of the block which it follows. With `whole`, sliding blocks are needed as full ones are.
    pub fn needed(&self, group: CacheGroup, blocks: usize, whole: bool) -> Range<usize> {
        match group {
            _ if !self.has(group) => 0..0,
            CacheGroup::Sliding if !whole => self.window_start(blocks * self.block_size)..blocks,
            CacheGroup::Full | CacheGroup::Sliding => 0..blocks,
            CacheGroup::Recurrent => blocks.saturating_sub(1)..blocks,
        }
    }

    /// The most blocks after which `has` finds all that resuming takes, for a sequence that has the first `nodes.start`
    /// already and whose nodes exist up to `nodes.end`.
    pub fn deepest_resumable(
        &self,
        nodes: Range<usize>,
        whole: bool,
        has: impl Fn(CacheGroup, usize) -> bool,
    ) -> usize {
        let mut blocks = nodes.end;
        while blocks > nodes.start {
            let absent = |group| {
                let needed = self.needed(group, blocks, whole);
                (needed.start.max(nodes.start)..needed.end).rev().find(|&index| !has(group, index))
            };
            match absent(CacheGroup::Recurrent).or_else(|| absent(CacheGroup::Sliding)) {
                Some(index) => blocks = index,
                None => break,
            }
        }
        blocks
    }

    /// The index of the first sliding block that the token at `position` attends to.
    pub fn window_start(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / self.block_size
    }
}
