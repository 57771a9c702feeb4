//! An engine's settings, and the limits that follow from them and the model.

use std::io;

use kvloom_cache::{CacheGroup, CacheShape};
use kvloom_model::{Model, ModelInfo, PAGE_TOKENS, Pool};

use crate::checkpoints;
use crate::cores::Cores;
use crate::draft::{CACHE_SHARE, Draft};
use crate::lookup::Lookup;

const LARGER_CACHE: &str = "--kv-cache-dtype int8 holds twice the tokens of auto";
const MAX_BLOCK_SIZE: usize = 1024;
const MAX_THREADS: usize = 1024;
/// A cache that is sized by the machine takes most of its memory if a context this long needs it. Agents start near it.
const AGENT_CONTEXT: usize = 32_768;

#[derive(Clone, Debug)]
pub struct EngineConfig {
    pub threads: usize,
    /// Engines with clones of one value take turns.
    pub cores: Cores,
    /// `None` takes the model's own context, or what the KV cache holds if that is less.
    pub max_model_len: Option<usize>,
    pub block_size: usize,
    /// An upper bound in bytes: a block takes memory only once it is used.
    pub kv_cache_memory: u64,
    /// The step budget. A step's length is what a long prompt adds to other streams' gap between tokens.
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    pub lookup: Option<Lookup>,
    pub draft: Option<Draft>,
    /// The token after which spans are computed, if not the model's start token.
    pub span_anchor: Option<u32>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            threads: Pool::default_threads(),
            cores: Cores::default(),
            max_model_len: None,
            block_size: 16,
            kv_cache_memory: 2 << 30,
            max_num_batched_tokens: 512,
            max_num_seqs: 128,
            lookup: None,
            draft: None,
            span_anchor: None,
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
    pub cache: CacheShape,
    /// The memory that the cache groups share.
    pub cache_bytes: usize,
    /// How many blocks of tokens that holds, with their KV in every attention layer.
    pub num_blocks: usize,
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    pub lookup: Option<Lookup>,
}

impl EngineInfo {
    /// The most cache memory that a sequence of `tokens` tokens holds at once.
    pub fn bytes_for(&self, tokens: usize) -> usize {
        let CacheShape { block_size, block_bytes, window } = self.cache;
        let blocks = tokens.div_ceil(block_size);
        // A window and a step, each of which may start part-way through a block.
        let sliding = blocks.min(window.div_ceil(block_size) + self.max_num_batched_tokens.div_ceil(block_size) + 2);
        // The state at the last block boundary, and those before and after a step.
        let states = 3 * block_bytes[CacheGroup::Recurrent];
        blocks * block_bytes[CacheGroup::Full] + sliding * block_bytes[CacheGroup::Sliding] + states
    }

    /// [`Self::bytes_for`] in the units of `num_blocks`.
    pub fn blocks_for(&self, tokens: usize) -> usize {
        self.bytes_for(tokens).div_ceil(self.cache.kv_bytes())
    }

    /// The tokens between a prompt's checkpoints, if the model has recurrent layers and so can resume nowhere else.
    pub fn checkpoint_interval(&self) -> Option<usize> {
        self.cache.has(CacheGroup::Recurrent).then(|| checkpoints::prompt_interval(&self.cache) * self.block_size)
    }

    /// The blocks before the checkpoint from which a decode worker goes on with a prompt of `tokens` tokens, unless
    /// the model needs none.
    pub(crate) fn handover_checkpoint(&self, tokens: usize) -> Option<usize> {
        (self.cache.checkpoint_bytes() > 0).then(|| checkpoints::prompt_end(&self.cache, tokens))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("--{flag} must be from {least} to {most}, not {value}")]
    OutOfRange { flag: &'static str, value: usize, least: usize, most: usize },
    #[error("--block-size must be a multiple of {PAGE_TOKENS}, not {0}")]
    BlockSize(usize),
    #[error("--kv-cache-memory is {have} bytes, but a sequence of {tokens} tokens needs {need}; {LARGER_CACHE}")]
    CacheTooSmall { have: u64, need: u64, tokens: usize },
    #[error("cannot get the engine's memory or threads ({0}); lower --kv-cache-memory or --threads")]
    Resources(io::Error),
}

impl EngineConfig {
    /// Checks what can be checked without the weights, for a model whose context is `context` tokens.
    pub fn check(&self, context: usize) -> Result<(), StartError> {
        let Self { threads, block_size, max_num_batched_tokens, max_num_seqs, .. } = *self;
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
        if block_size.is_multiple_of(PAGE_TOKENS) { Ok(()) } else { Err(StartError::BlockSize(block_size)) }
    }

    /// The `kv_cache_memory` for an engine that has `free` bytes to itself: half of them, or up to nine tenths if
    /// `max_model_len`, or else an agent's context, needs more. A draft model's cache comes out of them too.
    pub fn cache_memory_within(&self, model: &dyn Model, free: u64) -> u64 {
        let info = self.info(model);
        let needed = info.bytes_for(self.max_model_len.unwrap_or(info.max_model_len.min(AGENT_CONTEXT))) as u64;
        let free = if self.draft.is_some() { free / (CACHE_SHARE as u64 + 1) * CACHE_SHARE as u64 } else { free };
        needed.min(free / 10 * 9).max(free / 2)
    }

    /// The limits, whether or not the cache holds them.
    fn info(&self, model: &dyn Model) -> EngineInfo {
        let Self { block_size, kv_cache_memory, max_num_batched_tokens, max_num_seqs, .. } = *self;
        let ModelInfo { max_positions: context, vocab_size, start_token, .. } = model.info();
        let (cache, cache_bytes) = (model.cache_shape(block_size), kv_cache_memory.try_into().unwrap_or(usize::MAX));
        EngineInfo {
            max_model_len: self.max_model_len.unwrap_or(context),
            vocab_size,
            start_token: self.span_anchor.filter(|&token| (token as usize) < vocab_size).unwrap_or(start_token),
            block_size,
            cache,
            cache_bytes,
            num_blocks: cache_bytes / cache.kv_bytes(),
            max_num_batched_tokens,
            max_num_seqs,
            lookup: self.lookup,
        }
    }

    pub(crate) fn resolve(&self, model: &dyn Model) -> Result<EngineInfo, StartError> {
        let (&Self { block_size, kv_cache_memory, .. }, context) = (self, model.info().max_positions);
        self.check(context)?;
        let mut info = self.info(model);
        let cache_bytes = info.cache_bytes;
        let tokens = self.max_model_len.unwrap_or(block_size);
        if info.bytes_for(tokens) > cache_bytes {
            return Err(StartError::CacheTooSmall {
                have: kv_cache_memory,
                need: info.bytes_for(tokens) as u64,
                tokens,
            });
        }
        if info.bytes_for(info.max_model_len) > cache_bytes {
            let lengths = (block_size..context).step_by(block_size);
            let fitting = lengths.take_while(|&tokens| info.bytes_for(tokens) <= cache_bytes).count() * block_size;
            tracing::warn!(
                "--kv-cache-memory holds {fitting} tokens, so the context is that and not {context}; {LARGER_CACHE}"
            );
            info.max_model_len = fitting;
        }
        Ok(info)
    }
}
