//! A model that is loaded for the CPU.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvloom_cache::{CacheGroup, CacheShape, PerGroup};
use kvloom_kernels::{Cpu, Isa, KvElement, KvShape, LANES, Packer, StateCache};

use super::converted::Converted;
use super::forward::CpuBackend;
use super::load::Loader;
use super::weights::Weights;
use crate::backend::{Backend, Model, ModelInfo};
use crate::checkpoint::Checkpoint;
use crate::config::ModelConfig;
use crate::config::layers::KvSource;
use crate::digest::Digest;
use crate::error::LoadError;
use crate::precision::{Arithmetic, Precision};

/// A model's weights, ready to run. Any number of engines can share one.
pub struct CpuModel {
    config: ModelConfig,
    arithmetic: Arithmetic,
    digest: u64,
    pub(super) weights: Weights,
}

impl CpuModel {
    /// Reads and packs `files`, which are safetensors or the parts of a GGUF model, on `threads` threads.
    pub fn load(
        config: ModelConfig,
        files: &[PathBuf],
        arithmetic: impl Into<Arithmetic>,
        threads: usize,
    ) -> Result<Self, LoadError> {
        Self::load_through(None, config, files, arithmetic.into(), threads)
    }

    /// As [`Self::load`], but keeps int4 weights in the folder `cache`, and maps them from there if it has them.
    pub fn load_through(
        cache: Option<&Path>,
        config: ModelConfig,
        files: &[PathBuf],
        arithmetic: Arithmetic,
        threads: usize,
    ) -> Result<Self, LoadError> {
        config.check_precision(arithmetic.precision)?;
        let checkpoint = Checkpoint::of_decoder(&config, files)?;
        let mut cpu = Cpu::new(arithmetic.isa, threads).map_err(LoadError::Load)?;
        let mut load =
            |packer: &mut Packer| Loader::new(&config, &checkpoint, &mut cpu, arithmetic.precision, packer).load();
        let locate = |folder| Converted::locate(folder, files, Digest::of_settings(&config).finish());
        let converted = cache
            .filter(|_| arithmetic.precision == Precision::Int4)
            .map(locate)
            .transpose()
            .map_err(LoadError::Load)?;
        let mapped = converted.as_ref().and_then(Converted::open).and_then(|(mut packer, stored)| {
            let (weights, digest, found) = load(&mut packer).ok()?;
            (found.checksum == stored.checksum).then_some((weights, digest, stored))
        });
        let (weights, digest, summary) = match mapped {
            Some(mapped) => mapped,
            None => {
                converted
                    .iter()
                    .for_each(|converted| tracing::info!("converting the weights into {}", converted.path.display()));
                let mut packer = Packer::default();
                let loaded = load(&mut packer)?;
                if let Some(Err(error)) = converted.map(|converted| converted.write(&packer, loaded.2)) {
                    tracing::warn!(
                        "the converted weights cannot be kept ({error}); name another folder with --weight-cache-dir"
                    );
                }
                loaded
            }
        };
        digest.merge(summary.digest);
        Ok(Self { config, arithmetic, digest: digest.finish(), weights })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn isa(&self) -> Isa {
        self.arithmetic.isa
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
            element: if self.arithmetic.int8_kv { KvElement::Int8 } else { self.config.decoder.kv_element() },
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
            dtype: match self.arithmetic.precision {
                Precision::Bf16 if self.config.gguf.is_some() => "gguf",
                precision => precision.name(),
            },
            int8_kv: self.arithmetic.int8_kv,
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
