//! The seam between the scheduler and the hardware.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use kvloom_cache::{CacheGroup, CacheShape};
use kvloom_kernels::{Isa, NotFinite, bf16};

use crate::attended::Attended;

/// Loaded weights, on whatever hardware. Any number of engines can share one.
pub trait Model: Send + Sync {
    fn info(&self) -> ModelInfo;

    /// `block_size` must be a multiple of [`crate::PAGE_TOKENS`].
    fn cache_shape(&self, block_size: usize) -> CacheShape;

    /// A back end for one engine. Each cache group has as many blocks as fit in `cache_bytes`, and a block takes
    /// memory only from when it is written until it is discarded, so the engine can divide the bytes as it goes.
    fn backend(self: Arc<Self>, threads: usize, block_size: usize, cache_bytes: usize) -> io::Result<Box<dyn Backend>>;
}

/// What an engine must know of its model.
#[derive(Clone, Copy, Debug)]
pub struct ModelInfo {
    pub vocab_size: usize,
    /// The token that begins a text.
    pub start_token: u32,
    pub max_positions: usize,
    /// Covers every weight and setting that cached blocks depend on, and not the model's name or path. It may leave
    /// out the window of a model whose layers all slide, since blocks within the window do not depend on it.
    pub digest: u64,
    /// The name of the weights' precision.
    pub dtype: &'static str,
    /// Whether keys and values are stored as bytes.
    pub int8_kv: bool,
    /// The instructions with which to read its logits.
    pub isa: Isa,
}

/// A sequence's KV blocks in each attention group, indexed by position ÷ block size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blocks<'a> {
    pub full: &'a [u32],
    /// Empty if no layer slides. Entries before [`CacheShape::window_start`] of the first position in use are stale:
    /// they name blocks that other threads may be writing, and must not be read.
    pub sliding: &'a [u32],
}

impl<'a> Blocks<'a> {
    /// Those of an attention group.
    pub fn of(self, group: CacheGroup) -> &'a [u32] {
        if group == CacheGroup::Sliding { self.sliding } else { self.full }
    }
}

/// Where the recurrent layers' state comes from before a chunk, and where it goes. Other models ignore it.
///
/// A chunk's positions have no gaps then, and no chunk reads or writes a block that another in its batch writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recurrence<'a> {
    /// The block with the state before the chunk's first token, or `None` at position 0. It is left as it is, unless
    /// it is also the last snapshot's block.
    pub from: Option<u32>,
    /// Ascending, in distinct blocks. The last one follows the chunk's last token, and its block may hold the running
    /// state meanwhile.
    pub snapshots: &'a [Snapshot],
}

/// An order to leave the state after a sequence's first `tokens` tokens in a block of [`CacheGroup::Recurrent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub tokens: usize,
    pub block: u32,
}

/// Some tokens of one sequence, to be computed in one forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// Each token's position: strictly ascending, with gaps allowed. Every earlier position that is not listed must
    /// have KV already, or get it from an earlier chunk of the same batch.
    pub positions: &'a [u32],
    /// The sequence's KV blocks, to at least the last position listed.
    pub blocks: Blocks<'a>,
    pub recurrence: Recurrence<'a>,
    /// How many of the last tokens need logits.
    pub logit_rows: usize,
    /// Gets the attention that this chunk's tokens after its context pay to that context, in every layer.
    pub received: Option<&'a Attended>,
    /// By position, the last layer whose KV the token rewrites, counting from 0. Later layers keep what they have.
    /// A position beyond the list goes through every layer, as those that need logits must. Not for recurrent models.
    pub depths: &'a [u16],
    pub overrides: Option<&'a dyn Overrides>,
}

/// Inputs that take the place of some of a sequence's token embeddings, as an image's do.
pub trait Overrides: Debug + Sync {
    /// The input at `position`, as wide as the model, if it is not the token's own. May block.
    fn at(&self, position: u32) -> Result<Option<&[bf16]>, ForwardError>;
}

/// A position in the sequence that has these blocks.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub blocks: Blocks<'a>,
    pub position: usize,
}

/// Names the token whose logits are being delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogitsRow {
    /// Its chunk's index in the batch.
    pub chunk: usize,
    pub position: u32,
}

/// Takes each row of logits, which it may overwrite. Called from any thread, in any order.
pub type LogitsSink<'a> = dyn Fn(LogitsRow, &mut [f32]) + Sync + 'a;

/// A forward pass that did not finish. What it wrote to its blocks is not to be trusted.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ForwardError(pub String);

/// A model together with the KV storage of one engine.
pub trait Backend: Send {
    /// Computes and stores the KV of every token in `batch`, and delivers the logits that were asked for.
    ///
    /// A token's KV and logits depend only on its input, its position and the KV before it, never on the batch.
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError>;

    /// Copies the KV of `tokens` tokens from one sequence to another, in both attention groups, turning the keys to
    /// their new positions. Not for models with recurrent layers.
    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize);

    fn memory(&self) -> Arc<dyn BlockMemory>;
}

/// A back end's blocks as bytes, for any thread at any time. The caller sees to it that a forward pass neither writes
/// a block that is being read nor uses one that is being written or discarded.
pub trait BlockMemory: Send + Sync {
    /// The length of a block of `group` on its way in or out: 0 if the group has no layers.
    fn content_bytes(&self, group: CacheGroup) -> usize;
    fn read(&self, group: CacheGroup, block: u32, into: &mut [u8]);
    fn write(&self, group: CacheGroup, block: u32, from: &[u8]) -> Result<(), NotFinite>;
    /// Gives a block's memory back to the system. Only models with several groups need it.
    fn discard(&self, group: CacheGroup, block: u32);
}
