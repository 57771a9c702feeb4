//! The architectures that the one decoder runs. Each says how its `config.json` describes a [`Decoder`].

mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;

use serde_json::{Value, json};

use crate::config::layers::Decoder;
use crate::config::settings::Settings;
use crate::error::LoadError;

#[derive(Debug)]
pub(crate) struct Family {
    /// Its entries in `architectures`, the text model's first, and its values of `model_type`.
    names: &'static [&'static str],
    /// The defaults of its config class in transformers, where they are not Llama's.
    defaults: fn() -> Value,
    /// Parts of the tensor names that the loader asks for, each with what this family may call it.
    pub(crate) renames: &'static [(&'static str, &'static str)],
    pub(crate) describe: fn(&Settings<'_>) -> Result<Decoder, LoadError>,
}

const FAMILIES: [&Family; 17] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mistral::MINISTRAL3,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen3_5::QWEN3_5,
    &qwen3_5::QWEN3_5_MOE,
    &smollm3::SMOLLM3,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &granite::GRANITE_HYBRID,
    &phi3::PHI3,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &lfm2::LFM2,
    &gpt_oss::GPT_OSS,
];

impl Family {
    /// By any of its names.
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.into_iter().find(|family| family.names.contains(&name))
    }

    pub(crate) fn list() -> String {
        FAMILIES.map(|family| family.names[0]).join(", ")
    }

    pub(crate) fn is_one_of(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.names.contains(name))
    }

    pub(crate) fn defaults(&self) -> Value {
        let mut defaults = json!({
            "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "rope_parameters": {},
            "hidden_act": "silu", "bos_token_id": 1,
        });
        for (key, value) in (self.defaults)().as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        defaults
    }
}
