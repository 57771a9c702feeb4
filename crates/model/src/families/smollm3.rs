//! SmolLM3: Llama with some layers that do not rotate.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, FeedForward, Layer, Mlp};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings, unsupported};
use crate::error::LoadError;

pub(super) const SMOLLM3: Family = Family {
    names: &["SmolLM3ForCausalLM", "smollm3"],
    defaults: || {
        json!({
            "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true, "num_key_value_heads": 4,
            "no_rope_layer_interval": 4,
        })
    },
    renames: &[],
    describe,
};

fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    // In spite of its name, the list has a 1 for each layer that rotates.
    let (listed, interval) =
        (settings.optional::<Vec<u8>>("no_rope_layers")?, settings.size("no_rope_layer_interval")?);
    let rotates = |layer: usize| match &listed {
        Some(listed) => listed.get(layer) != Some(&0),
        None => !(layer + 1).is_multiple_of(interval),
    };
    let slides = settings.flag("use_sliding_window")?;
    let default = |layer| if slides && !rotates(layer) { LayerType::Sliding } else { LayerType::Full };
    let types = settings.layer_types(&[LayerType::Full, LayerType::Sliding], default)?;
    if listed.as_ref().is_some_and(|listed| listed.len() < types.len()) {
        return unsupported("its no_rope_layers does not list every layer");
    }
    let rotating = Attention::new(settings, Rope::read(settings)?)?.with_biases(settings)?;
    let still = Attention { rope: None, ..rotating.clone() };
    let mlp = FeedForward::Dense(Mlp { bias: settings.flag("mlp_bias")?, ..Mlp::new(settings, "intermediate_size")? });
    let layer = |(index, kind)| Layer::attention(if rotates(index) { &rotating } else { &still }, kind, mlp);
    let decoder = Decoder::new(settings, types.into_iter().enumerate().map(layer))?;
    Ok(Decoder { window: settings.optional_size("sliding_window")?, ..decoder })
}
