//! The accounts of a paged KV cache: which blocks are free, held or cached, and which prefix each one holds.
//! No I/O, no clock, and no KV: a block is only a number here.

mod checkpoints;
mod groups;
mod hash;
mod observer;
mod pins;
mod pool;
mod table;
mod trie;
mod worth;

pub use checkpoints::FORK_TOKENS;
pub use groups::{CacheGroup, CacheShape, PerGroup};
pub use hash::{BlockHash, Chain, ImageKey, Recipe, RepairKey};
pub use observer::{Observer, Stored};
pub use pins::{Pin, Pins};
pub use pool::{BlockCounts, BlockId, Discard};
pub use table::{BlockTable, Demand};
pub use trie::BlockTrie;
pub use worth::Checkpoint;
