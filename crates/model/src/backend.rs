//! The seam between the scheduler and the hardware.

use std::fmt::Debug;

use kvloom_kernels::{KvCache, NotFinite, Received, bf16};

/// Some tokens of one sequence, to be computed in one forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// Each token's position: strictly ascending, with gaps allowed. Every earlier position that is not listed must
    /// have KV already, or get it from an earlier chunk of the same batch.
    pub positions: &'a [u32],
    /// The sequence's KV blocks, from position 0 to at least the last one listed.
    pub blocks: &'a [u32],
    /// How many of the last tokens need logits.
    pub logit_rows: usize,
    /// Gets the attention that this chunk's tokens after its context pay to that context, in every layer.
    pub received: Option<&'a Received>,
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
    pub blocks: &'a [u32],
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

    /// Copies the KV of `tokens` tokens from one sequence to another, turning the keys to their new positions.
    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize);
}

/// A back end's KV blocks as bytes, for any thread at any time. The caller sees to it that a forward pass neither
/// writes a block that is being read nor uses one that is being written.
pub trait BlockMemory: Send + Sync {
    /// The length of every slice below.
    fn block_bytes(&self) -> usize;
    fn read(&self, block: u32, into: &mut [u8]);
    fn write(&self, block: u32, from: &[u8]) -> Result<(), NotFinite>;
}

impl BlockMemory for KvCache {
    fn block_bytes(&self) -> usize {
        self.shape().content_bytes()
    }

    fn read(&self, block: u32, into: &mut [u8]) {
        self.read_block(block, into);
    }

    fn write(&self, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        self.write_block(block, from)
    }
}
