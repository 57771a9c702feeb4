//! A model that is loaded for the CPU.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use kvloom_cache::{CacheGroup, CacheShape, PerGroup};
use kvloom_kernels::{Cpu, Isa, KvShape, LANES, Precision, StateCache};

use super::forward::CpuBackend;
use super::load::Loader;
use super::weights::Weights;
use crate::backend::{Backend, Model, ModelInfo};
use crate::checkpoint::Checkpoint;
use crate::config::ModelConfig;
use crate::config::layers::KvSource;
use crate::digest::Digest;
use crate::error::LoadError;

/// How a model is computed.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    pub isa: Isa,
    pub precision: Precision,
}

impl From<Isa> for Arithmetic {
    fn from(isa: Isa) -> Self {
        Self { isa, precision: Precision::default() }
    }
}

/// A model's weights, ready to run. Any number of engines can share one.
pub struct CpuModel {
    config: ModelConfig,
    arithmetic: Arithmetic,
    digest: u64,
    pub(super) weights: Weights,
}

impl CpuModel {
    /// Reads and packs the safetensors `files` on `threads` threads.
    pub fn load(
        config: ModelConfig,
        files: &[PathBuf],
        arithmetic: impl Into<Arithmetic>,
        threads: usize,
    ) -> Result<Self, LoadError> {
        let (arithmetic, digest) = (arithmetic.into(), Digest::of_settings(&config));
        let checkpoint = Checkpoint::open(files)?.stored_as(config.family.renames, config.quantization);
        let cpu = Cpu::new(arithmetic.isa, threads).map_err(LoadError::Load)?;
        let weights = Loader::new(&config, &checkpoint, &digest, cpu, arithmetic.precision).load()?;
        Ok(Self { config, arithmetic, digest: digest.finish(), weights })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn isa(&self) -> Isa {
        self.arithmetic.isa
    }

    pub fn precision(&self) -> Precision {
        self.arithmetic.precision
    }

    /// See [`ModelInfo::digest`].
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The shape of an attention group's blocks, which may have no layers.
    pub(super) fn kv_shape(&self, group: CacheGroup, block_size: usize) -> KvShape {
        let layers = self.config.decoder.attentions();
        let mut stored =
            layers.filter(|layer| layer.group() == group && layer.kv_source != KvSource::Shared).peekable();
        let (heads, head_dim) = stored.peek().map_or((1, LANES), |layer| layer.kv_shape());
        KvShape {
            element: self.config.decoder.kv_element(),
            layers: stored.count(),
            heads,
            head_dim: head_dim.next_multiple_of(LANES),
            block_size,
        }
    }

    pub(super) fn embed(&self, token: u32, into: &mut [f32]) {
        self.weights.embeddings.as_ref().unwrap_or(&self.weights.head).read_row(self.isa(), token as usize, into);
        into.iter_mut().for_each(|x| *x *= self.config.decoder.embedding_scale);
    }
}

impl Model for CpuModel {
    fn info(&self) -> ModelInfo {
        ModelInfo {
            vocab_size: self.config.vocab_size,
            start_token: self.config.start_token,
            max_positions: self.config.max_positions,
            digest: self.digest,
            dtype: self.precision().name(),
            isa: self.isa(),
        }
    }

    fn cache_shape(&self, block_size: usize) -> CacheShape {
        let window = self.config.decoder.window;
        let block_bytes = PerGroup::from_fn(|group| match group {
            CacheGroup::Sliding if window.is_none() => 0,
            CacheGroup::Full | CacheGroup::Sliding => self.kv_shape(group, block_size).block_bytes(),
            CacheGroup::Recurrent => StateCache::block_bytes(self.weights.state_len),
        });
        CacheShape { block_size, block_bytes, window: window.unwrap_or(0) }
    }

    fn backend(self: Arc<Self>, threads: usize, block_size: usize, cache_bytes: usize) -> io::Result<Box<dyn Backend>> {
        Ok(Box::new(CpuBackend::new(self, threads, block_size, cache_bytes)?))
    }
}
