//! Granite 3 and 4: Llama with four multipliers, then with experts, then with Mamba-2 layers and a shared expert.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, Experts, FeedForward, Layer, Mixer, Mlp, Recurrence};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings, unsupported};
use crate::error::LoadError;

const RENAMES: &[(&str, &str)] = &[
    ("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    ("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    ("mlp.experts", "block_sparse_moe.experts"),
    ("mlp.gate.", "block_sparse_moe.router.layer."),
    ("mlp.gate.", "block_sparse_moe.router."),
    ("mlp.gate_up_proj", "shared_mlp.input_linear"),
    ("mlp.down_proj", "shared_mlp.output_linear"),
    ("mlp.shared_expert.gate_up_proj", "shared_mlp.input_linear"),
    ("mlp.shared_expert.down_proj", "shared_mlp.output_linear"),
];

pub(super) const GRANITE: Family = Family {
    names: &["GraniteForCausalLM", "granite"],
    defaults,
    renames: &[],
    describe: |settings| with_multipliers(settings, super::llama::describe(settings)?),
};

pub(super) const GRANITE_MOE: Family =
    Family { names: &["GraniteMoeForCausalLM", "granitemoe"], defaults, renames: RENAMES, describe: with_experts };

pub(super) const GRANITE_HYBRID: Family = Family {
    names: &["GraniteMoeHybridForCausalLM", "granitemoehybrid"],
    defaults,
    renames: RENAMES,
    describe: hybrid,
};

fn defaults() -> serde_json::Value {
    json!({
        "embedding_multiplier": 1, "residual_multiplier": 1, "attention_multiplier": 1, "logits_scaling": 1,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024, "mamba_n_heads": 128,
        "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true,
    })
}

fn with_multipliers(settings: &Settings<'_>, mut decoder: Decoder) -> Result<Decoder, LoadError> {
    let temperature = settings.positive("attention_multiplier")?.recip();
    decoder.attentions_mut().for_each(|attention| attention.temperature = temperature);
    Ok(Decoder {
        embedding_scale: settings.positive("embedding_multiplier")?,
        residual_scale: settings.positive("residual_multiplier")?,
        logit_scale: settings.positive("logits_scaling")?.recip(),
        ..decoder
    })
}

fn experts(settings: &Settings<'_>) -> Result<Experts, LoadError> {
    Experts::new(settings, Mlp::new(settings, "intermediate_size")?, "num_experts_per_tok")
}

fn with_experts(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let attention = Attention::new(settings, Rope::read(settings)?)?.with_biases(settings)?;
    let (experts, types) = (experts(settings)?, settings.layer_types(&[LayerType::Full], |_| LayerType::Full)?);
    let layers = types.into_iter().map(|kind| Layer::attention(&attention, kind, FeedForward::Experts(experts)));
    with_multipliers(settings, Decoder::new(settings, layers)?)
}

fn hybrid(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let rope = match settings.optional::<String>("position_embedding_type")?.as_deref() {
        Some("rope") => Rope::read(settings)?,
        Some("nope") | None => None,
        Some(other) => {
            return unsupported(format!("its position_embedding_type is {other:?}, not \"rope\" or \"nope\""));
        }
    };
    let attention = Attention::new(settings, rope)?.with_biases(settings)?;
    let shared = Mlp::new(settings, "shared_intermediate_size")?;
    let feed_forward = match settings.size_or_none("num_local_experts")? {
        Some(_) => FeedForward::SharedExpert { experts: experts(settings)?, shared, gated: false },
        None => FeedForward::Dense(shared),
    };
    let layer = |kind| match kind {
        LayerType::Linear => Ok(Layer { mixer: mamba(settings)?, feed_forward }),
        _ => Ok(Layer::attention(&attention, kind, feed_forward)),
    };
    let types = settings.layer_types(&[LayerType::Full, LayerType::Linear], |_| LayerType::Linear)?;
    let layers = types.into_iter().map(layer).collect::<Result<Vec<_>, LoadError>>()?;
    with_multipliers(settings, Decoder::new(settings, layers)?)
}

fn mamba(settings: &Settings<'_>) -> Result<Mixer, LoadError> {
    settings.expect("hidden_act", &[json!("silu"), json!("swish")])?;
    let (heads, width) =
        (settings.size("mamba_n_heads")?, settings.size("mamba_expand")? * settings.size("hidden_size")?);
    if !width.is_multiple_of(heads) {
        return unsupported(format!("mamba_n_heads is {heads}, which does not divide mamba_expand × hidden_size"));
    }
    settings.expect("mamba_d_head", &[json!(width / heads), json!("auto")])?;
    // transformers writes an infinite limit as an object.
    let step_limits = match settings.optional::<(f32, serde_json::Value)>("time_step_limit")? {
        None => [0.0, f32::INFINITY],
        Some((least, most)) if most.is_object() => [least, f32::INFINITY],
        Some((least, most)) => [least, settings.parse("time_step_limit", &most)?],
    };
    let shape = Recurrence {
        heads,
        key_heads: settings.size("mamba_n_groups")?,
        key_dim: settings.size("mamba_d_state")?,
        value_dim: width / heads,
        taps: settings.size("mamba_d_conv")?,
    };
    let (convolution_bias, projection_bias) = (settings.flag("mamba_conv_bias")?, settings.flag("mamba_proj_bias")?);
    Ok(Mixer::Mamba2 { shape, convolution_bias, projection_bias, step_limits })
}
