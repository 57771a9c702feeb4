//! Rotary position embedding: its settings, and the frequencies that they give.

use std::f32::consts::TAU;

use kvloom_kernels::Rotary;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::settings::{Settings, unsupported};
use crate::error::LoadError;

/// Keys of `rope_parameters` that do nothing to text.
const INERT: [&str; 5] = ["finetuned", "interleaved", "max_position_embeddings", "mrope_interleaved", "mrope_section"];

/// `rope_parameters` in `config.json`, or the older `rope_scaling`.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct RopeFields {
    pub(crate) rope_theta: Option<f32>,
    pub(crate) rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    pub(crate) partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    pub(crate) original_max_position_embeddings: Option<f32>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    pub(crate) llama_4_scaling_beta: Option<f32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Rope {
    pub(crate) theta: f32,
    /// The share of a head's dimensions that turn.
    share: f64,
    pub(crate) scaling: Scaling,
    /// See [`Rotary::magnitude`].
    magnitude: f32,
    /// See [`Rotary::query_growth`].
    pub(crate) query_growth: Option<(f32, u32)>,
}

/// How a model stretches its `context` by slowing the rotation.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) enum Scaling {
    None,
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
    /// The same, but the blend runs evenly over the pairs between, whose range may be rounded outwards.
    Yarn {
        factor: f32,
        slow: f32,
        fast: f32,
        context: f32,
        whole_pairs: bool,
    },
    /// A factor for each pair: one list for sequences within the original context, and one for longer ones.
    LongRope {
        short: Vec<f32>,
        long: Vec<f32>,
        context: usize,
        extended: bool,
    },
    /// The frequencies and pairs are those of a whole head, but the slowest pairs stand still.
    Proportional {
        factor: f32,
    },
}

impl RopeFields {
    /// The one rotation of a model that has no other, in either spelling.
    pub(crate) fn read(settings: &Settings<'_>) -> Result<Self, LoadError> {
        let parameters: Self = settings.get("rope_parameters")?;
        let mut fields = match settings.optional::<Self>("rope_scaling")? {
            Some(scaling) if scaling.kind() != "default" || !scaling.others.is_empty() => scaling,
            scaling => Self { rope_theta: scaling.and_then(|scaling| scaling.rope_theta), ..parameters.clone() },
        };
        fields.rope_theta = parameters.rope_theta.or(fields.rope_theta).or(Some(settings.get("rope_theta")?));
        let share = fields.partial_rotary_factor.or(parameters.partial_rotary_factor);
        fields.partial_rotary_factor = share.or(settings.optional("partial_rotary_factor")?);
        let context = settings.optional("original_max_position_embeddings")?;
        fields.original_max_position_embeddings = context.or(fields.original_max_position_embeddings);
        Ok(fields)
    }

    pub(crate) fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.old_type.as_deref()).unwrap_or("default")
    }

    /// For a family that pairs the dimensions of whole heads.
    pub(crate) fn whole(self, settings: &Settings<'_>) -> Result<Rope, LoadError> {
        match self.partial_rotary_factor {
            Some(share) if share != 1.0 && self.kind() != "proportional" => {
                unsupported(format!("its partial_rotary_factor is {share}, and its architecture turns whole heads"))
            }
            _ => self.partial(settings),
        }
    }

    /// For a family that may turn only the first dimensions of a head.
    pub(crate) fn partial(self, settings: &Settings<'_>) -> Result<Rope, LoadError> {
        let inert = |key: &str, value: &Value| INERT.contains(&key) && (key, value) != ("interleaved", &true.into());
        let unknown = self.others.iter().find(|(key, value)| !value.is_null() && !inert(key, value));
        let unknown = unknown.map(|(key, _)| key.as_str());
        if let Some(key) = unknown.or(self.llama_4_scaling_beta.map(|_| "llama_4_scaling_beta")) {
            return unsupported(format!("its RoPE setting {key} is not implemented for its architecture"));
        }
        let (scaling, magnitude) = self.scaling(settings.length("max_position_embeddings")? as f32)?;
        Ok(Rope {
            theta: self.need(self.rope_theta, "rope_theta")?,
            share: self.partial_rotary_factor.unwrap_or(1.0),
            scaling,
            magnitude: self.need(Some(magnitude), "attention_factor")?,
            query_growth: None,
        })
    }

    fn need(&self, value: Option<f32>, name: &str) -> Result<f32, LoadError> {
        match value {
            Some(value) if value > 0.0 && value.is_finite() => Ok(value),
            _ => unsupported(format!("RoPE scaling ({:?}) needs a positive {name}", self.kind())),
        }
    }

    /// The scaling, and the magnitude that goes with it.
    fn scaling(&self, max_positions: f32) -> Result<(Scaling, f32), LoadError> {
        let context = self.original_max_position_embeddings.unwrap_or(max_positions);
        let context = self.need(Some(context), "original_max_position_embeddings")?;
        let factor = |default| self.need(self.factor.or(default), "factor");
        let given = |value: Option<f32>| value.filter(|&value| value != 0.0);
        Ok(match self.kind() {
            "default" => (Scaling::None, 1.0),
            "linear" => (Scaling::Linear { factor: factor(None)? }, 1.0),
            "proportional" => (Scaling::Proportional { factor: factor(Some(1.0))? }, 1.0),
            "llama3" => {
                let (factor, slow) = (factor(None)?, self.need(self.low_freq_factor, "low_freq_factor")?);
                let fast = self.need(self.high_freq_factor, "high_freq_factor")?;
                (Scaling::Llama3 { factor, slow, fast, context }, 1.0)
            }
            "yarn" => {
                let factor = factor(Some(max_positions / context))?;
                let slow = self.need(given(self.beta_slow).or(Some(1.0)), "beta_slow")?;
                let fast = self.need(given(self.beta_fast).or(Some(32.0)), "beta_fast")?;
                let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let weights = given(self.mscale).zip(given(self.mscale_all_dim));
                let magnitude = weights.map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
                let whole_pairs = self.truncate.unwrap_or(true);
                (Scaling::Yarn { factor, slow, fast, context, whole_pairs }, self.attention_factor.unwrap_or(magnitude))
            }
            "longrope" => {
                let magnitude = (1.0 + factor(Some(max_positions / context))?.max(1.0).ln() / context.ln()).sqrt();
                let list = |factors: &Option<Vec<f32>>, name| {
                    factors.iter().flatten().map(|&factor| self.need(Some(factor), name)).collect::<Result<_, _>>()
                };
                let (short, long) =
                    (list(&self.short_factor, "short_factor")?, list(&self.long_factor, "long_factor")?);
                let scaling = Scaling::LongRope { short, long, context: context as usize, extended: false };
                (scaling, self.attention_factor.unwrap_or(magnitude))
            }
            "dynamic" => {
                return unsupported("its RoPE scaling is \"dynamic\", under which cached keys change as a text grows");
            }
            kind => return unsupported(format!("its RoPE scaling is {kind:?}, which is not implemented")),
        })
    }
}

impl Rope {
    /// The one rotation of a family that pairs the dimensions of whole heads.
    pub(crate) fn read(settings: &Settings<'_>) -> Result<Option<Self>, LoadError> {
        RopeFields::read(settings)?.whole(settings).map(Some)
    }

    /// The dimensions that turn.
    fn turning(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.share) as usize
    }

    /// The dimensions that are paired with one another.
    fn paired(&self, head_dim: usize) -> usize {
        if matches!(self.scaling, Scaling::Proportional { .. }) { head_dim } else { self.turning(head_dim) }
    }

    pub(super) fn check(&self, head_dim: usize) -> Result<(), LoadError> {
        let (share, pairs) = (self.share, self.paired(head_dim).div_ceil(2));
        if !(0.0..=1.0).contains(&share) || 2 * pairs > head_dim {
            return unsupported(format!("head_dim {head_dim} with partial_rotary_factor {share} does not make pairs"));
        }
        match &self.scaling {
            Scaling::LongRope { short, long, .. } if short.len() != pairs || long.len() != pairs => {
                unsupported(format!("its short_factor and long_factor must each have {pairs} numbers"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn rotary(&self, head_dim: usize) -> Rotary {
        let frequencies = (0..self.paired(head_dim).div_ceil(2)).map(|pair| self.frequency(head_dim, pair)).collect();
        Rotary { frequencies, magnitude: self.magnitude, query_growth: self.query_growth }
    }

    /// Radians per position, in f32 as transformers computes them.
    fn frequency(&self, head_dim: usize, pair: usize) -> f32 {
        let dim = self.paired(head_dim) as f32;
        let frequency = self.theta.powf((2 * pair) as f32 / dim).recip();
        let blend = |factor: f32, kept: f32| (1.0 - kept) * frequency / factor + kept * frequency;
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Proportional { .. } if pair >= self.turning(head_dim) / 2 => 0.0,
            Scaling::Linear { factor } | Scaling::Proportional { factor } => frequency / factor,
            Scaling::Llama3 { factor, slow, fast, context } => match context * frequency / TAU {
                turns if turns <= slow => frequency / factor,
                turns if turns >= fast => frequency,
                turns => blend(factor, (turns - slow) / (fast - slow)),
            },
            Scaling::Yarn { factor, slow, fast, context, whole_pairs } => {
                let pair_with = |turns: f32| dim * (context / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (low, high) = (pair_with(fast), pair_with(slow));
                let (low, high) = if whole_pairs { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(dim - 1.0));
                let span = if low == high { 0.001 } else { high - low };
                blend(factor, 1.0 - ((pair as f32 - low) / span).clamp(0.0, 1.0))
            }
            Scaling::LongRope { ref short, ref long, extended, .. } => {
                frequency / if extended { long[pair] } else { short[pair] }
            }
        }
    }
}
