//! An engine's settings, and the limits that follow from them and the model.

use std::io;

use kvloom_model::{CpuModel, PAGE_TOKENS, Pool};

use crate::lookup::Lookup;

const MAX_BLOCK_SIZE: usize = 1024;
const MAX_THREADS: usize = 1024;

#[derive(Clone, Debug)]
pub struct EngineConfig {
    pub threads: usize,
    /// `None` takes the model's own context, or what the KV cache holds if that is less.
    pub max_model_len: Option<usize>,
    pub block_size: usize,
    /// An upper bound in bytes: a block takes memory only once it is used.
    pub kv_cache_memory: u64,
    /// The step budget. A step's length is what a long prompt adds to other streams' gap between tokens.
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    pub lookup: Option<Lookup>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            threads: Pool::default_threads(),
            max_model_len: None,
            block_size: 16,
            kv_cache_memory: 2 << 30,
            max_num_batched_tokens: 512,
            max_num_seqs: 128,
            lookup: None,
        }
    }
}

/// What an engine can take.
#[derive(Clone, Copy, Debug)]
pub struct EngineInfo {
    /// The most tokens, prompt and output together, in a sequence. One that long always fits the cache.
    pub max_model_len: usize,
    pub vocab_size: usize,
    pub start_token: u32,
    pub block_size: usize,
    pub num_blocks: usize,
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    pub lookup: Option<Lookup>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("--{flag} must be from {least} to {most}, not {value}")]
    OutOfRange { flag: &'static str, value: usize, least: usize, most: usize },
    #[error("--block-size must be a multiple of {PAGE_TOKENS}, not {0}")]
    BlockSize(usize),
    #[error("--kv-cache-memory is {have} bytes, but a sequence of {tokens} tokens needs {need}")]
    CacheTooSmall { have: u64, need: u64, tokens: usize },
    #[error("cannot get the engine's memory or threads ({0}); lower --kv-cache-memory or --threads")]
    Resources(io::Error),
}

impl EngineConfig {
    pub(crate) fn resolve(&self, model: &CpuModel) -> Result<EngineInfo, StartError> {
        let Self { threads, block_size, kv_cache_memory, max_num_batched_tokens, max_num_seqs, .. } = *self;
        let context = model.config().max_positions;
        for (flag, value, least, most) in [
            ("threads", threads, 1, MAX_THREADS),
            ("block-size", block_size, PAGE_TOKENS, MAX_BLOCK_SIZE),
            ("max-model-len", self.max_model_len.unwrap_or(context), 2, context),
            ("max-num-batched-tokens", max_num_batched_tokens, 1, u32::MAX as usize),
            ("max-num-seqs", max_num_seqs, 1, u32::MAX as usize),
        ] {
            if !(least..=most).contains(&value) {
                return Err(StartError::OutOfRange { flag, value, least, most });
            }
        }
        if !block_size.is_multiple_of(PAGE_TOKENS) {
            return Err(StartError::BlockSize(block_size));
        }

        let block_bytes = model.block_bytes(block_size) as u64;
        let num_blocks = (kv_cache_memory / block_bytes).min(u32::MAX.into()) as usize;
        let tokens = self.max_model_len.unwrap_or(block_size);
        if num_blocks * block_size < tokens {
            let need = tokens.div_ceil(block_size) as u64 * block_bytes;
            return Err(StartError::CacheTooSmall { have: kv_cache_memory, need, tokens });
        }
        let max_model_len = self.max_model_len.unwrap_or(context.min(num_blocks * block_size));
        if self.max_model_len.is_none() && max_model_len < context {
            tracing::warn!("--kv-cache-memory holds {max_model_len} tokens, so the context is that and not {context}");
        }
        let (vocab_size, start_token) = (model.config().vocab_size, model.config().start_token);
        Ok(EngineInfo {
            max_model_len,
            vocab_size,
            start_token,
            block_size,
            num_blocks,
            max_num_batched_tokens,
            max_num_seqs,
            lookup: self.lookup,
        })
    }
}
