//! Qwen 3.5: three layers of Gated DeltaNet to one of gated attention, whose heads turn in part.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, Experts, FeedForward, Layer, Mixer, Mlp, Recurrence};
use crate::config::rope::RopeFields;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const QWEN3_5: Family = Family {
    names: &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", "qwen3_5"],
    defaults,
    renames: &[],
    describe: |settings| describe(settings, FeedForward::Dense(Mlp::new(settings, "intermediate_size")?)),
};

pub(super) const QWEN3_5_MOE: Family = Family {
    names: &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", "qwen3_5_moe"],
    defaults,
    renames: &[],
    describe: |settings| {
        settings.expect("norm_topk_prob", &[json!(true)])?;
        settings.expect("mlp_only_layers", &[json!([])])?;
        let experts = Experts::new(settings, Mlp::new(settings, "moe_intermediate_size")?, "num_experts_per_tok")?;
        let shared = Mlp::new(settings, "shared_expert_intermediate_size")?;
        describe(settings, FeedForward::SharedExpert { experts, shared, gated: true })
    },
};

fn defaults() -> serde_json::Value {
    json!({
        "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts_per_tok": 8,
    })
}

fn describe(settings: &Settings<'_>, feed_forward: FeedForward) -> Result<Decoder, LoadError> {
    for key in ["hidden_act", "output_gate_type"] {
        settings.expect(key, &[json!("silu"), json!("swish")])?;
    }
    settings.expect("attn_output_gate", &[json!(true)])?;
    let plain = Attention::new(settings, Some(RopeFields::read(settings)?.partial(settings)?))?;
    let attention = Attention { head_norm: true, gated: true, ..plain }.with_biases(settings)?;
    let shape = Recurrence {
        heads: settings.size("linear_num_value_heads")?,
        key_heads: settings.size("linear_num_key_heads")?,
        key_dim: settings.size("linear_key_head_dim")?,
        value_dim: settings.size("linear_value_head_dim")?,
        taps: settings.size("linear_conv_kernel_dim")?,
    };
    let period = settings.size("full_attention_interval")?;
    let default = |layer| LayerType::Linear.with_full_every(period, layer);
    let layer = |kind| match kind {
        LayerType::Linear => Layer { mixer: Mixer::DeltaNet(shape), feed_forward },
        _ => Layer::attention(&attention, kind, feed_forward),
    };
    let layers = settings.layer_types(&[LayerType::Full, LayerType::Linear], default)?.into_iter().map(layer);
    Ok(Decoder { gain_offset: 1.0, ..Decoder::new(settings, layers)? })
}
