//! Vector kernels, their scalar references, and the thread pool. The home of `unsafe`.
//!
//! **A row's result depends on that row alone.** Every sum runs in one order, fixed by absolute column or token
//! position, whatever the number of rows, the tile that a row lands in or the thread that takes it. That is what
//! makes cached, batched and recomputed results equal bit for bit. Different [`Isa`]s round differently.
#![allow(unsafe_code)]

mod activation;
mod arena;
mod attention;
mod buffer;
mod bytes;
mod encoder;
mod experts;
mod hadamard;
mod heads;
mod isa;
mod kv;
mod layer_inputs;
mod logits;
mod matmul;
mod matrix;
mod norm;
mod packer;
mod pages;
mod pool;
mod quantized;
mod received;
mod recurrent;
pub mod reference;
mod rotary;
mod rows;
mod simd;
mod tile;

pub use activation::Activation;
pub use arena::{Growth, NotFinite};
pub use attention::Queries;
pub use encoder::LayerNorm;
pub use experts::{Routing, TopK};
pub use half::{bf16, f16};
pub use heads::Heads;
pub use isa::{Isa, IsaError};
pub use kv::{KvCache, KvElement, KvShape, PAGE_TOKENS, Slot};
pub use matmul::Output;
pub use matrix::{Format, Matrix, STRIP_ROWS};
pub use norm::RmsNorm;
pub use packer::{Packer, Strip};
pub use pool::Pool;
pub use quantized::Quant;
pub use received::{Readers, Received};
pub use recurrent::{Convolution, ConvolutionOutput, Run, Scan, ScanRule, ScanShape, StateCache};
pub use rotary::{Rotary, Rotations};
pub use rows::{Operands, Rows};
pub use simd::LANES;

/// The widest attention head that the kernels take.
pub const MAX_HEAD_DIM: usize = 512;

/// An instruction set and the threads that run it. The kernels are its methods.
pub struct Cpu {
    pub isa: Isa,
    pub pool: Pool,
    inputs: quantized::Inputs,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads)?, inputs: quantized::Inputs::default() })
    }
}
