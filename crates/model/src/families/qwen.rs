//! Qwen 2, with biases on its queries, keys and values; Qwen 3, which normalises its heads; and Qwen 3 with experts.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, Experts, FeedForward, Layer, Mlp};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const QWEN2: Family = Family {
    names: &["Qwen2ForCausalLM", "qwen2"],
    defaults: || json!({"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}),
    renames: &[],
    describe: |settings| {
        settings.flag("attention_bias")?;
        dense(settings, &Attention { qkv_bias: true, ..Attention::new(settings, Rope::read(settings)?)? })
    },
};

pub(super) const QWEN3: Family = Family {
    names: &["Qwen3ForCausalLM", "qwen3"],
    defaults: || json!({"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128}),
    renames: &[],
    describe: |settings| dense(settings, &qwen3_attention(settings)?),
};

pub(super) const QWEN3_MOE: Family = Family {
    names: &["Qwen3MoeForCausalLM", "qwen3_moe"],
    defaults: || json!({"max_position_embeddings": 32768, "sliding_window": 4096, "decoder_sparse_step": 1, "num_experts_per_tok": 8}),
    renames: &[],
    describe: with_experts,
};

fn qwen3_attention(settings: &Settings<'_>) -> Result<Attention, LoadError> {
    Attention { head_norm: true, ..Attention::new(settings, Rope::read(settings)?)? }.with_biases(settings)
}

fn window(settings: &Settings<'_>) -> Result<Option<usize>, LoadError> {
    if settings.flag("use_sliding_window")? { settings.optional_size("sliding_window") } else { Ok(None) }
}

fn dense(settings: &Settings<'_>, attention: &Attention) -> Result<Decoder, LoadError> {
    let (mlp, full_layers) = (Mlp::new(settings, "intermediate_size")?, settings.get("max_window_layers")?);
    let default = |layer| if layer < full_layers { LayerType::Full } else { LayerType::Sliding };
    let types = settings.layer_types(&[LayerType::Full, LayerType::Sliding], default)?;
    let layers = types.into_iter().map(|kind| Layer::attention(attention, kind, FeedForward::Dense(mlp)));
    Ok(Decoder { window: window(settings)?, ..Decoder::new(settings, layers)? })
}

fn with_experts(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let (attention, window) = (qwen3_attention(settings)?, window(settings)?);
    let experts = Experts::new(settings, Mlp::new(settings, "moe_intermediate_size")?, "num_experts_per_tok")?;
    let experts = Experts { renormalise: settings.flag("norm_topk_prob")?, ..experts };
    let dense: Vec<usize> = settings.optional("mlp_only_layers")?.unwrap_or_default();
    let step = settings.size("decoder_sparse_step")?;
    let layer = |(index, kind): (usize, LayerType)| {
        let feed_forward = if dense.contains(&index) || !(index + 1).is_multiple_of(step) {
            FeedForward::Dense(Mlp::new(settings, "intermediate_size")?)
        } else {
            FeedForward::Experts(experts)
        };
        Ok(Layer::attention(&attention, kind, feed_forward))
    };
    let kind = if window.is_some() { LayerType::Sliding } else { LayerType::Full };
    let layers = settings.layer_types(&[kind], |_| kind)?.into_iter().enumerate().map(layer);
    Ok(Decoder { window, ..Decoder::new(settings, layers.collect::<Result<Vec<_>, LoadError>>()?)? })
}
