//! Weights and forward passes. The engine sees only [`Backend`]: it knows nothing of tensors, and this crate knows
//! nothing of requests or of which blocks are shared.

mod attended;
mod backend;
mod checkpoint;
mod config;
mod cpu;
mod digest;
mod encoder;
mod error;
mod families;
mod gguf;
mod pooling;
mod precision;
mod vision;

pub use attended::Attended;
pub use backend::{
    Backend, BlockMemory, Blocks, Chunk, ForwardError, LogitsRow, LogitsSink, Model, ModelInfo, Overrides, Place,
    Recurrence, Snapshot,
};
pub use config::ModelConfig;
pub use cpu::CpuModel;
pub use error::LoadError;
pub use kvloom_cache::{CacheGroup, CacheShape, PerGroup};
pub use kvloom_kernels::{Isa, NotFinite, PAGE_TOKENS, Pool, bf16};
pub use pooling::{PoolingBackend, PoolingConfig, PoolingInput, PoolingModel};
pub use precision::{Arithmetic, Precision};
pub use vision::{VisionBackend, VisionConfig, VisionModel};
