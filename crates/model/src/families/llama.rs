//! Llama, of which every other family is a variation.

use serde_json::json;

use super::Family;
use crate::config::layers::{Attention, Decoder, FeedForward, Layer, Mlp};
use crate::config::rope::Rope;
use crate::config::settings::{LayerType, Settings};
use crate::error::LoadError;

pub(super) const LLAMA: Family =
    Family { names: &["LlamaForCausalLM", "llama"], defaults: || json!({}), renames: &[], describe };

pub(super) fn describe(settings: &Settings<'_>) -> Result<Decoder, LoadError> {
    let attention = Attention::new(settings, Rope::read(settings)?)?.with_biases(settings)?;
    let mlp = Mlp { bias: settings.flag("mlp_bias")?, ..Mlp::new(settings, "intermediate_size")? };
    let types = settings.layer_types(&[LayerType::Full], |_| LayerType::Full)?;
    Decoder::new(settings, types.into_iter().map(|kind| Layer::attention(&attention, kind, FeedForward::Dense(mlp))))
}
