//! The frequencies of rotary position embedding.

use std::f32::consts::TAU;

use serde::Deserialize;

/// `rope_parameters` in `config.json`, or the older `rope_scaling`.
#[derive(Deserialize)]
pub(crate) struct RopeFields {
    pub(crate) rope_theta: Option<f32>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

/// How a model stretches its context by slowing the rotation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scaling {
    Linear {
        factor: f32,
    },
    /// Pairs that turn under `slow` times in the original context are slowed in full, those that turn over `fast` times
    /// not at all.
    Llama3 {
        factor: f32,
        slow: f32,
        fast: f32,
        context: f32,
    },
}

impl RopeFields {
    pub(crate) fn scaling(&self) -> Result<Option<Scaling>, String> {
        let kind = self.rope_type.as_deref().or(self.old_type.as_deref()).unwrap_or("default");
        let need = |value: Option<f32>, name: &str| {
            value.filter(|&value| value > 0.0).ok_or_else(|| format!("RoPE scaling ({kind:?}) needs a positive {name}"))
        };
        Ok(Some(match kind {
            "default" => return Ok(None),
            "linear" => Scaling::Linear { factor: need(self.factor, "factor")? },
            "llama3" => Scaling::Llama3 {
                factor: need(self.factor, "factor")?,
                slow: need(self.low_freq_factor, "low_freq_factor")?,
                fast: need(self.high_freq_factor, "high_freq_factor")?,
                context: need(self.original_max_position_embeddings, "original_max_position_embeddings")?,
            },
            _ => return Err(format!("its RoPE scaling is {kind:?}, not \"llama3\" or \"linear\"")),
        }))
    }
}

/// Radians per position for each pair of a head's dimensions, in f32 as transformers computes them.
pub(crate) fn frequencies(head_dim: usize, theta: f32, scaling: Option<Scaling>) -> Vec<f32> {
    let scaled = |frequency: f32| match scaling {
        None => frequency,
        Some(Scaling::Linear { factor }) => frequency / factor,
        Some(Scaling::Llama3 { factor, slow, fast, context }) => match context * frequency / TAU {
            turns if turns <= slow => frequency / factor,
            turns if turns >= fast => frequency,
            turns => {
                let kept = (turns - slow) / (fast - slow);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        },
    };
    (0..head_dim / 2).map(|pair| scaled(theta.powf((2 * pair) as f32 / head_dim as f32).recip())).collect()
}
