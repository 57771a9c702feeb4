//! Gemma 4: Gemma 3 with wider heads on full layers, KV shared between layers, per-layer embeddings and experts.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, Experts, FeedForward, KvSource, Layer, LayerInputs, Mlp};
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const GEMMA4: Family = Family {
    names: &["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration", "gemma4_text", "gemma4"],
    defaults: || {
        json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "max_position_embeddings": 131_072, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
            "sliding_window": 512, "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
            "hidden_act": "gelu_pytorch_tanh", "bos_token_id": 2,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        })
    },
    renames: &[("mlp.experts.", "experts."), ("mlp.gate.", "router.proj.")],
    describe,
};

/// An entry of `per_layer_config`.
#[derive(Clone, Copy, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Overrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    // Attention in both directions among an image's tokens does nothing to text.
    settings.expect("use_bidirectional_attention", &[json!("vision"), json!(false)])?;
    let default = |layer| LayerType::Sliding.with_full_every(6, layer);
    let mut types = settings.layer_types(&[LayerType::Full, LayerType::Sliding], default)?;
    // transformers makes the last layer a full one, whatever the file says.
    types.pop();
    types.push(LayerType::Full);

    let first_shared = types.len().saturating_sub(settings.optional("num_kv_shared_layers")?.unwrap_or(0));
    let mlp = Mlp::new(settings, "intermediate_size")?;
    let layer = |(index, kind)| {
        let (mut attention, mut mlp) = (attention(settings, index, kind)?, mlp);
        if index >= first_shared {
            attention.kv_source = KvSource::Shared;
            mlp.width *= if settings.flag("use_double_wide_mlp")? { 2 } else { 1 };
        }
        let feed_forward = if settings.flag("enable_moe_block")? {
            let expert = Mlp::new(settings, "moe_intermediate_size")?;
            FeedForward::Parallel(mlp, Experts::new(settings, expert, "top_k_experts")?)
        } else {
            FeedForward::Dense(mlp)
        };
        Ok(Layer::attention(&attention, kind, feed_forward))
    };
    let layers = types.into_iter().enumerate().map(layer).collect::<Result<Vec<_>, LoadError>>()?;
    let layer_inputs = match settings.size_or_none("hidden_size_per_layer_input")? {
        Some(width) => Some(LayerInputs {
            width,
            vocab_size: settings.size("vocab_size_per_layer_input")?,
            activation: mlp.activation,
        }),
        None => None,
    };
    Ok(Decoder { layer_scalars: true, layer_inputs, ..super::gemma3::decoder(settings, layers)? })
}

fn attention(settings: &Settings<'_>, index: usize, kind: LayerType) -> Result<Attention, LoadError> {
    let (full, ropes) = (kind == LayerType::Full, settings.get::<super::gemma3::Ropes>("rope_parameters")?);
    let rope = if full { ropes.full_attention } else { ropes.sliding_attention };
    let plain = Attention::new(settings, Some(rope.unwrap_or_default().whole(settings)?))?.with_biases(settings)?;
    let keys_as_values = settings.flag("attention_k_eq_v")? && full;
    let overrides = match settings.optional::<std::collections::HashMap<String, Overrides>>("per_layer_config")? {
        Some(layers) => layers.into_iter().find(|(key, _)| key.parse() == Ok(index)).unwrap_or_default().1,
        None if full => Overrides {
            head_dim: Some(settings.size("global_head_dim")?),
            num_key_value_heads: settings.optional_size("num_global_key_value_heads")?.filter(|_| keys_as_values),
        },
        None => Overrides::default(),
    };
    Ok(Attention {
        head_dim: overrides.head_dim.unwrap_or(plain.head_dim),
        kv_heads: overrides.num_key_value_heads.unwrap_or(plain.kv_heads),
        temperature: 1.0,
        head_norm: true,
        value_norm: true,
        kv_source: if keys_as_values { KvSource::KeysAsValues } else { KvSource::Own },
        ..plain
    })
}
