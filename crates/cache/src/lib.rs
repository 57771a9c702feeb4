//! The accounts of a paged KV cache: which blocks are free, held or cached, and which prefix each one holds.
//! No I/O, no clock, and no KV: a block is only a number here.

mod groups;
mod hash;
mod observer;
mod pool;
mod trie;

pub use groups::{CacheGroup, CacheShape, PerGroup};
pub use hash::{BlockHash, Chain, ImageKey};
pub use observer::{Observer, Stored};
pub use pool::{BlockCounts, BlockId};
pub use trie::{BlockTable, BlockTrie};
