//! gpt-oss: sliding and full layers in turn, attention sinks, biases everywhere, and experts with a clamped gate.

use serde_json::json;

use super::Family;
use crate::config::layers::{Activation, Attention, Decoder, Experts, FeedForward, Layer, Mlp};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const GPT_OSS: Family = Family {
    names: &["GptOssForCausalLM", "gpt_oss"],
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "head_dim": 64, "num_key_value_heads": 8,
            "attention_bias": true, "sliding_window": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
            "swiglu_limit": 7, "rope_theta": 150_000,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
            },
        })
    },
    renames: &[("mlp.gate.", "mlp.router.")],
    describe,
};

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    settings.expect("hidden_act", &[json!("silu")])?;
    let attention =
        Attention { sinks: true, ..Attention::new(settings, Rope::read(settings)?)? }.with_biases(settings)?;
    let (alpha, limit) = (settings.positive("swiglu_alpha")?, settings.positive("swiglu_limit")?);
    let mlp = Mlp {
        width: settings.size("intermediate_size")?,
        activation: Activation::ClampedSwish { alpha, limit },
        bias: true,
    };
    let experts =
        FeedForward::Experts(Experts { interleaved: true, ..Experts::new(settings, mlp, "num_experts_per_tok")? });
    let default = |layer| LayerType::Sliding.with_full_every(2, layer);
    let types = settings.layer_types(&[LayerType::Full, LayerType::Sliding], default)?;
    let layers = types.into_iter().map(|kind| Layer::attention(&attention, kind, experts));
    Ok(Decoder { window: settings.optional_size("sliding_window")?, ..Decoder::new(settings, layers)? })
}
