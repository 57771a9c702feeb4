//! LFM2: gated short convolutions, and attention in a few layers.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, FeedForward, Layer, Mixer, Mlp};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const LFM2: Family = Family {
    names: &["Lfm2ForCausalLM", "lfm2"],
    defaults: || {
        json!({
            "max_position_embeddings": 128_000, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
            "num_key_value_heads": 8, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_multiple_of": 256,
            "block_ffn_dim_multiplier": 1,
        })
    },
    renames: &[
        ("input_layernorm", "operator_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("model.norm", "model.embedding_norm"),
        ("o_proj", "out_proj"),
        ("q_norm", "q_layernorm"),
        ("k_norm", "k_layernorm"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
    ],
    describe,
};

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    settings.expect("hidden_act", &[json!("silu")])?;
    settings.expect("block_use_swiglu", &[json!(true)])?;
    let attention = Attention { head_norm: true, ..Attention::new(settings, Rope::read(settings)?)? };
    let convolution =
        Mixer::ShortConvolution { taps: settings.size("conv_L_cache")?, bias: settings.flag("conv_bias")? };
    let (feed_forward, attending) =
        (FeedForward::Dense(mlp(settings)?), settings.optional::<Vec<usize>>("full_attn_idxs")?);
    let default = |layer| match &attending {
        Some(layers) if !layers.contains(&layer) => LayerType::Convolution,
        _ => LayerType::Full,
    };
    let layer = |kind| match kind {
        LayerType::Convolution => Layer { mixer: convolution.clone(), feed_forward },
        _ => Layer::attention(&attention, kind, feed_forward),
    };
    Decoder::new(
        settings,
        settings.layer_types(&[LayerType::Full, LayerType::Convolution], default)?.into_iter().map(layer),
    )
}

fn mlp(settings: &Settings<'_>) -> Result<Mlp, LoadError> {
    let key = settings.spelling("block_ff_dim", "intermediate_size");
    let mut mlp = Mlp::new(settings, key)?;
    if settings.flag("block_auto_adjust_ff_dim")? {
        mlp.width = 2 * mlp.width / 3;
        if let Some(multiplier) = settings.optional::<f64>("block_ffn_dim_multiplier")? {
            let width = settings.check_size(key, (multiplier * mlp.width as f64) as usize)?;
            mlp.width = width.next_multiple_of(settings.size("block_multiple_of")?);
        }
    }
    settings.check_size(key, mlp.width).map(|_| mlp)
}
