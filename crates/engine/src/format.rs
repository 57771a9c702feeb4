//! What two engines must have in common to use each other's KV.

use std::fmt;

use kvloom_model::ModelInfo;

/// Its text, such as `model-0123456789abcdef.bf16.block-16`, is what transfers compare and what names a model's folder
/// on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvFormat {
    pub model: u64,
    /// Of the weights. KV is always stored as bf16, but its values depend on this.
    pub dtype: &'static str,
    pub block_size: usize,
}

impl KvFormat {
    pub(crate) fn of(model: &ModelInfo, block_size: usize) -> Self {
        Self { model: model.digest, dtype: model.dtype, block_size }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "model-{:016x}.{}.block-{}", self.model, self.dtype, self.block_size)
    }
}
