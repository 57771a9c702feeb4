//! Gemma 3: sliding and full layers that rotate differently, GeGLU, and a normalisation after each part.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, FeedForward, Layer, Mlp};
use crate::config::rope::RopeFields;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const GEMMA3: Family = Family {
    names: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "gemma3_text", "gemma3"],
    // The multimodal checkpoints leave out every setting that has its default.
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            "hidden_act": "gelu_pytorch_tanh", "bos_token_id": 2,
        })
    },
    renames: &[],
    describe,
};

/// `rope_parameters`, in a family that has them for each type of layer.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ropes {
    pub(super) full_attention: Option<RopeFields>,
    pub(super) sliding_attention: Option<RopeFields>,
}

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let ropes: Ropes = settings.get("rope_parameters")?;
    let (mut full, mut sliding) =
        (ropes.full_attention.unwrap_or_default(), ropes.sliding_attention.unwrap_or_default());
    // Older configs have these three settings instead.
    let theta = full.rope_theta.unwrap_or(settings.get("rope_theta")?);
    full = settings.optional("rope_scaling")?.unwrap_or(full);
    full.rope_theta.get_or_insert(theta);
    sliding.rope_theta.get_or_insert(settings.get("rope_local_base_freq")?);

    let temperature = settings.positive("query_pre_attn_scalar")?.sqrt();
    let attention = |rope: RopeFields| {
        let plain = Attention::new(settings, Some(rope.whole(settings)?))?;
        Attention { temperature, head_norm: true, ..plain }.with_biases(settings)
    };
    let (full, sliding) = (attention(full)?, attention(sliding)?);
    let (mlp, period) = (Mlp::new(settings, "intermediate_size")?, settings.size("sliding_window_pattern")?);
    let default = |layer| LayerType::Sliding.with_full_every(period, layer);
    let layers = settings.layer_types(&[LayerType::Full, LayerType::Sliding], default)?.into_iter().map(|kind| {
        Layer::attention(if kind == LayerType::Full { &full } else { &sliding }, kind, FeedForward::Dense(mlp))
    });
    Ok(Decoder { gain_offset: 1.0, ..decoder(settings, layers)? })
}

/// What Gemma 3 and 4 have in common.
pub(super) fn decoder(settings: &Settings<'_>, layers: impl IntoIterator<Item = Layer>) -> Result<Decoder, LoadError> {
    Ok(Decoder {
        window: Some(settings.size("sliding_window")?),
        output_norms: true,
        embedding_scale: (settings.size("hidden_size")? as f32).sqrt(),
        logit_cap: settings.optional_positive("final_logit_softcapping")?,
        ..Decoder::new(settings, layers)?
    })
}
