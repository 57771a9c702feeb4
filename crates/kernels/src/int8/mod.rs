//! Products in 8-bit integers.
//!
//! Both sides are cut into blocks of [`BLOCK`] columns, each with a scale of its own. A block is first turned by a
//! Hadamard matrix. That leaves dot products as they were and spreads the few huge values that activations have over
//! the whole block, so they no longer set its scale. Within a block the sum is an exact integer.

mod product;
mod quantize;

pub(crate) use self::product::BytePanel;
pub(crate) use self::quantize::{Bytes, PackPanel, ReadRow};
use crate::simd::LANES;
use crate::tile::{PANEL, TILE_ROWS};

/// Columns that share a scale.
pub(crate) const BLOCK: usize = 4 * LANES;

/// One block of one tile of the left side. Word `i` of a row has its columns `i`, `i + 16`, `i + 32` and `i + 48`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct LeftBlock {
    words: [[u32; LANES]; TILE_ROWS],
    scales: [f32; LANES],
    /// See `Simd::start_integers`.
    excess: [i32; LANES],
}

/// One block of one panel of weights.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RightBlock {
    words: [[u32; PANEL]; LANES],
    /// Each has the bf16 scale of an output in its low half, and that of the output [`LANES`] later in its high half.
    scales: [u32; LANES],
}

// SAFETY: plain numbers, with no padding between or after them.
unsafe impl bytemuck::Zeroable for LeftBlock {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for LeftBlock {}
// SAFETY: as above.
unsafe impl bytemuck::Zeroable for RightBlock {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for RightBlock {}
