//! Following a cache's contents from outside.

use crate::groups::CacheGroup;
use crate::hash::{BlockHash, ImageKey};

/// Hears of every block that enters or leaves a trie, in order. It is called in the middle of scheduling, so it must
/// only take note.
pub trait Observer: Send {
    fn stored(&mut self, group: CacheGroup, block: Stored<'_>);
    fn removed(&mut self, group: CacheGroup, hash: BlockHash);
}

#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    pub hash: BlockHash,
    pub parent: Option<BlockHash>,
    pub tokens: &'a [u32],
    /// Only a first block has one.
    pub salt: Option<&'a str>,
    /// Of its first token.
    pub position: usize,
    /// Those that have tokens in it.
    pub images: &'a [ImageKey],
}
