//! `config.json`: a model's shape, and whether it can be run.

use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::Path;

use kvloom_kernels::{LANES, MAX_HEAD_DIM};
use serde::Deserialize;
use serde_json::Value;

use crate::error::LoadError;
use crate::family::Family;
use crate::rope::{self, RopeFields, Scaling};

/// The shape of a decoder that the kernels can run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// No further than a sliding window, within which attention is as if there were none.
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub rope_theta: f32,
    pub tied_embeddings: bool,
    /// The token that begins a text.
    pub start_token: u32,
    pub(crate) family: Family,
    pub(crate) rope_scaling: Option<Scaling>,
}

/// The file's fields. Absent ones take the defaults of transformers' `LlamaConfig`.
#[derive(Deserialize)]
struct File {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    rope_parameters: Option<RopeFields>,
    rope_scaling: Option<RopeFields>,
    sliding_window: Option<NonZeroU32>,
    use_sliding_window: Option<bool>,
    tie_word_embeddings: Option<bool>,
    bos_token_id: Option<u32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    quantization_config: Option<Value>,
}

pub(crate) fn read_json(path: &Path) -> Result<Value, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|cause| LoadError::Unreadable { path: path.into(), cause })?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| LoadError::Invalid { path: path.into(), cause: cause.to_string() })
}

impl ModelConfig {
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        let invalid = |cause: &dyn Display| LoadError::Invalid { path: path.into(), cause: cause.to_string() };
        let json = crate::vision::decoder_config(read_json(path)?);
        // The architecture goes first: another one's config would otherwise fail on some missing field.
        let name = json["architectures"][0].as_str().or(json["model_type"].as_str()).unwrap_or("none named");
        let family = Family::named(name).ok_or_else(|| LoadError::Architecture(name.to_owned()))?;
        let file = serde_path_to_error::deserialize::<_, File>(json).map_err(|cause| invalid(&cause))?;
        let config = file.resolve(family).map_err(LoadError::Unsupported)?;
        match file.unsupported_feature().or_else(|| config.unsupported_shape()) {
            Some(cause) => Err(LoadError::Unsupported(cause)),
            None => Ok(config),
        }
    }

    fn unsupported_shape(&self) -> Option<String> {
        let Self { hidden_size, heads, kv_heads, head_dim, .. } = *self;
        if !hidden_size.is_multiple_of(LANES) {
            Some(format!("hidden_size {hidden_size} is not a multiple of {LANES}"))
        } else if !head_dim.is_multiple_of(LANES) || !(LANES..=MAX_HEAD_DIM).contains(&head_dim) {
            Some(format!("head_dim {head_dim} is not a multiple of {LANES} up to {MAX_HEAD_DIM}"))
        } else if !heads.is_multiple_of(kv_heads) {
            Some(format!("{heads} attention heads cannot share {kv_heads} key-value heads evenly"))
        } else if self.rope_theta <= 0.0 || self.norm_epsilon <= 0.0 {
            Some("rope_theta and rms_norm_eps must be positive".into())
        } else {
            None
        }
    }

    pub(crate) fn rope_frequencies(&self) -> Vec<f32> {
        rope::frequencies(self.head_dim, self.rope_theta, self.rope_scaling)
    }
}

impl File {
    fn ropes(&self) -> impl Iterator<Item = &RopeFields> {
        self.rope_parameters.iter().chain(&self.rope_scaling)
    }

    fn resolve(&self, family: Family) -> Result<ModelConfig, String> {
        let size = |value: NonZeroU32| value.get() as usize;
        let (hidden_size, heads) = (size(self.hidden_size), size(self.num_attention_heads));
        let window = self.sliding_window.filter(|_| self.use_sliding_window.unwrap_or(family.slides));
        Ok(ModelConfig {
            vocab_size: size(self.vocab_size),
            hidden_size,
            intermediate_size: size(self.intermediate_size),
            layers: size(self.num_hidden_layers),
            heads,
            kv_heads: self.num_key_value_heads.map_or(heads, size),
            head_dim: self.head_dim.map_or(hidden_size / heads, size),
            max_positions: self.max_position_embeddings.map_or(2048, size).min(window.map_or(usize::MAX, size)),
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope_theta: self.ropes().find_map(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0),
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
            start_token: self.bos_token_id.unwrap_or(1).min(self.vocab_size.get() - 1),
            family,
            rope_scaling: self.ropes().find_map(|rope| rope.scaling().transpose()).transpose()?,
        })
    }

    /// A setting that would give wrong answers if it were ignored.
    fn unsupported_feature(&self) -> Option<String> {
        if let Some(activation) = self.hidden_act.as_ref().filter(|name| *name != "silu") {
            Some(format!("its activation is {activation:?}, not \"silu\""))
        } else if self.attention_bias == Some(true) || self.mlp_bias == Some(true) {
            Some("its output or MLP projections have biases".into())
        } else {
            self.quantization_config.as_ref().map(|_| "its weights are quantized".into())
        }
    }
}
