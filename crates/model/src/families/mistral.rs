//! Mistral, whose layers may slide, and Ministral 3, whose queries grow with their position.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, FeedForward, Layer, Mlp};
use crate::config::rope::{Rope, RopeFields};
use crate::config::settings::{LayerType, Settings, unsupported};
use crate::error::LoadError;

pub(super) const MISTRAL: Family = Family {
    names: &[
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "Mistral3ForConditionalGeneration",
        "mistral",
        "ministral",
        "mistral3",
    ],
    defaults: || json!({"max_position_embeddings": 131_072, "sliding_window": 4096}),
    renames: &[],
    describe: |settings| with_rope(settings, RopeFields::read(settings)?.whole(settings)?),
};

pub(super) const MINISTRAL3: Family = Family {
    names: &["Ministral3ForCausalLM", "ministral3"],
    defaults: || {
        json!({
            "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
            },
        })
    },
    renames: &[],
    describe: ministral3,
};

fn ministral3(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let mut fields = RopeFields::read(settings)?;
    let growth = match (fields.llama_4_scaling_beta.take(), fields.original_max_position_embeddings) {
        (None, _) => None,
        (Some(beta), Some(period @ 1.0..)) => Some((beta, period as u32)),
        _ => return unsupported("its llama_4_scaling_beta needs a positive original_max_position_embeddings"),
    };
    let mut rope = fields.whole(settings)?;
    rope.query_growth = growth;
    with_rope(settings, rope)
}

/// Llama with no biases, and with a window on every layer that `layer_types` does not exempt.
pub(super) fn with_rope(settings: &Settings<'_>, rope: Rope) -> Result<Decoder, LoadError> {
    let attention = Attention::new(settings, Some(rope))?;
    let mlp = FeedForward::Dense(Mlp::new(settings, "intermediate_size")?);
    let types = settings.layer_types(&[LayerType::Full, LayerType::Sliding], |_| LayerType::Sliding)?;
    let layers = types.into_iter().map(|kind| Layer::attention(&attention, kind, mlp));
    Ok(Decoder { window: settings.optional_size("sliding_window")?, ..Decoder::new(settings, layers)? })
}
