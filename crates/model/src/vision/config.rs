//! The parts of a vision model's `config.json`.

use std::num::NonZeroU16;
use std::path::Path;

use kvloom_kernels::{LANES, MAX_HEAD_DIM, PAGE_TOKENS};
use serde::Deserialize;
use serde_json::Value;

use crate::config::ModelConfig;
use crate::config::settings::read_json;
use crate::error::LoadError;

/// The shape of an image encoder that the kernels can run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VisionConfig {
    /// The side of the square of pixels that is encoded at once.
    pub tile_size: usize,
    /// The decoder's hidden size.
    pub output_size: usize,
    /// The token whose input an image's embedding replaces.
    pub image_token: u32,
    pub(super) patch_size: usize,
    /// The side of the square of patches that makes one token.
    pub(super) merge: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) norm_epsilon: f32,
}

/// Absent fields take the defaults of transformers' `Idefics3Config`.
#[derive(Deserialize)]
struct File {
    image_token_id: Option<u32>,
    scale_factor: Option<NonZeroU16>,
    vision_config: Encoder,
}

#[derive(Deserialize)]
struct Encoder {
    image_size: Option<NonZeroU16>,
    patch_size: Option<NonZeroU16>,
    hidden_size: Option<NonZeroU16>,
    intermediate_size: Option<NonZeroU16>,
    num_hidden_layers: Option<NonZeroU16>,
    num_attention_heads: Option<NonZeroU16>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
}

fn has_vision(config: &Value) -> bool {
    matches!(config["model_type"].as_str(), Some("idefics3" | "smolvlm")) && config["text_config"].is_object()
}

/// The config of a vision model's decoder, as if it stood alone. Any other config is that already.
pub(crate) fn decoder_config(mut config: Value) -> Value {
    if !has_vision(&config) {
        return config;
    }
    let mut decoder = config["text_config"].take();
    // This names the class that the decoder was trained in. Its `model_type` names the layout.
    decoder["architectures"] = Value::Null;
    for name in ["tie_word_embeddings", "quantization_config"] {
        decoder[name] = config[name].take();
    }
    decoder
}

impl VisionConfig {
    /// `None` for a model that takes no images.
    pub fn read(path: &Path) -> Result<Option<Self>, LoadError> {
        let json = (!kvloom_gguf::is_gguf(path)).then(|| read_json(path)).transpose()?;
        let Some(json) = json.filter(has_vision) else { return Ok(None) };
        let File { image_token_id, scale_factor, vision_config: file } = serde_path_to_error::deserialize(json)
            .map_err(|cause| LoadError::Invalid { path: path.into(), cause: cause.to_string() })?;
        if let Some(activation) = file.hidden_act.filter(|name| name != "gelu_pytorch_tanh") {
            return Err(LoadError::Unsupported(format!("its image encoder's activation is {activation:?}")));
        }
        let size = |value: Option<NonZeroU16>, default| value.map_or(default, |value| value.get().into());
        let config = Self {
            tile_size: size(file.image_size, 224),
            output_size: ModelConfig::read(path)?.hidden_size,
            image_token: image_token_id.unwrap_or(128_257),
            patch_size: size(file.patch_size, 32),
            merge: size(scale_factor, 2),
            hidden_size: size(file.hidden_size, 1152),
            intermediate_size: size(file.intermediate_size, 3072),
            layers: size(file.num_hidden_layers, 12),
            heads: size(file.num_attention_heads, 16),
            norm_epsilon: file.layer_norm_eps.unwrap_or(1e-6),
        };
        config.check().map(|()| Some(config))
    }

    fn check(&self) -> Result<(), LoadError> {
        let multiples = [
            ("hidden_size", self.hidden_size, self.heads * LANES),
            ("intermediate_size", self.intermediate_size, 2 * LANES),
            ("image_size", self.tile_size, self.patch_size * self.merge),
            ("patch_size", self.patch_size, 4),
            ("number of patches", self.patches(), PAGE_TOKENS),
        ];
        let fault = match multiples.into_iter().find(|&(_, value, unit)| !value.is_multiple_of(unit)) {
            Some((name, value, unit)) => format!("{name} {value} is not a multiple of {unit}"),
            None if self.hidden_size / self.heads > MAX_HEAD_DIM => format!("heads are wider than {MAX_HEAD_DIM}"),
            None => return Ok(()),
        };
        Err(LoadError::Unsupported(format!("its image encoder's {fault}")))
    }

    /// The embeddings that one tile yields.
    pub fn tokens_per_tile(&self) -> usize {
        self.patches() / self.merge.pow(2)
    }

    pub(super) fn patches(&self) -> usize {
        (self.tile_size / self.patch_size).pow(2)
    }

    pub(super) fn patch_values(&self) -> usize {
        3 * self.patch_size.pow(2)
    }

    /// The line and column of the patch in an activation's `row`. Attention ignores order, so the patches of each
    /// token lie in consecutive rows from the start, and nothing has to be shuffled at the end.
    pub(super) fn patch_at(&self, row: usize) -> (usize, usize) {
        let (merge, across) = (self.merge, self.tile_size / self.patch_size / self.merge);
        let (token, within) = (row / merge.pow(2), row % merge.pow(2));
        (token / across * merge + within / merge, token % across * merge + within % merge)
    }
}
