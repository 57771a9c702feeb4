//! What two engines must have in common to use each other's KV.

use std::fmt;

use kvloom_model::ModelInfo;

/// Its text, such as `model-0123456789abcdef.bf16.block-16`, is what transfers compare and what names a model's folder
/// on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvFormat {
    pub model: u64,
    /// Of the weights, on which the values of KV depend.
    pub dtype: &'static str,
    pub int8_kv: bool,
    pub block_size: usize,
}

impl KvFormat {
    pub(crate) fn of(model: &ModelInfo, block_size: usize) -> Self {
        Self { model: model.digest, dtype: model.dtype, int8_kv: model.int8_kv, block_size }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kv = if self.int8_kv { ".kv-int8" } else { "" };
        write!(f, "model-{:016x}.{}{kv}.block-{}", self.model, self.dtype, self.block_size)
    }
}
