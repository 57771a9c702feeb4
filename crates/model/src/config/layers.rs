//! A decoder as data. Every family describes itself in these terms, and the one forward pass runs the description.
//!
//! The serialised form goes into the digest, so renaming a field makes stored KV unreachable.

use kvloom_cache::CacheGroup;
use kvloom_kernels::{KvElement, MAX_HEAD_DIM};
use serde::Serialize;

use super::rope::Rope;
use super::settings::{LayerType, Settings, unsupported};
use crate::error::LoadError;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Decoder {
    pub(crate) layers: Vec<Layer>,
    /// The most tokens that a sliding layer's query attends to, its own included.
    pub(crate) window: Option<usize>,
    pub(crate) norm_epsilon: f32,
    /// Added to the stored gains of normalisations, other than a recurrence's own.
    pub(crate) gain_offset: f32,
    /// Whether the output of each mixer and feed-forward part is normalised before it joins the residual.
    pub(crate) output_norms: bool,
    pub(crate) embedding_scale: f32,
    /// A factor on the output of each mixer and feed-forward part.
    pub(crate) residual_scale: f32,
    /// Whether each layer ends by multiplying the residual by a stored number.
    pub(crate) layer_scalars: bool,
    pub(crate) layer_inputs: Option<LayerInputs>,
    pub(crate) logit_scale: f32,
    /// Logits become `cap × tanh(logit ÷ cap)`.
    pub(crate) logit_cap: Option<f32>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Layer {
    pub(crate) mixer: Mixer,
    pub(crate) feed_forward: FeedForward,
}

/// The part of a layer through which tokens see earlier ones.
#[derive(Clone, Debug, Serialize)]
pub(crate) enum Mixer {
    Attention(Attention),
    /// A convolution over `taps` tokens, between two gates.
    ShortConvolution {
        taps: usize,
        bias: bool,
    },
    DeltaNet(Recurrence),
    Mamba2 {
        shape: Recurrence,
        convolution_bias: bool,
        projection_bias: bool,
        step_limits: [f32; 2],
    },
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Attention {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// What the product of a query and a key is divided by.
    pub(crate) temperature: f32,
    pub(crate) slides: bool,
    pub(crate) rope: Option<Rope>,
    pub(crate) qkv_bias: bool,
    pub(crate) out_bias: bool,
    /// Each query head and key head is normalised before its rotation.
    pub(crate) head_norm: bool,
    /// Each value head is normalised, with no gain.
    pub(crate) value_norm: bool,
    pub(crate) kv_source: KvSource,
    /// The projection of each query head also gives a gate for its output.
    pub(crate) gated: bool,
    pub(crate) sinks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum KvSource {
    Own,
    /// One projection gives both.
    KeysAsValues,
    /// Those of the latest layer of the same cache group that has its own.
    Shared,
}

/// The shape of a linear recurrence, and of the convolution before it.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Recurrence {
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) taps: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
    /// Experts, and an MLP that every token uses. If it is `gated`, the token also gives its weight.
    SharedExpert {
        experts: Experts,
        shared: Mlp,
        gated: bool,
    },
    /// An MLP and experts side by side, each between normalisations of its own.
    Parallel(Mlp, Experts),
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Mlp {
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    pub(crate) bias: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    /// The experts that each token uses.
    pub(crate) chosen: usize,
    /// Whether the chosen experts' weights add up to 1.
    pub(crate) renormalise: bool,
    /// The router has a bias if the experts do.
    pub(crate) mlp: Mlp,
    /// Whether the checkpoint has a column for each output, with gate and up in turn.
    pub(crate) interleaved: bool,
}

/// See [`kvloom_kernels::Activation`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    ClampedSwish { alpha: f32, limit: f32 },
}

/// A second embedding of the token, with a slice for each layer.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct LayerInputs {
    pub(crate) width: usize,
    pub(crate) vocab_size: usize,
    pub(crate) activation: Activation,
}

impl Decoder {
    /// These layers, and Llama's all else.
    pub(crate) fn new(settings: &Settings<'_>, layers: impl IntoIterator<Item = Layer>) -> Result<Self, LoadError> {
        Ok(Self {
            layers: layers.into_iter().collect(),
            window: None,
            norm_epsilon: settings.positive(settings.spelling("rms_norm_eps", "norm_eps"))?,
            gain_offset: 0.0,
            output_norms: false,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            layer_scalars: false,
            layer_inputs: None,
            logit_scale: 1.0,
            logit_cap: None,
        })
    }

    /// A small error in attention can change which experts a token uses, so a model with experts gets finer KV.
    pub(crate) fn kv_element(&self) -> KvElement {
        let dense = self.layers.iter().all(|layer| matches!(layer.feed_forward, FeedForward::Dense(_)));
        if dense { KvElement::Bf16 } else { KvElement::F16 }
    }

    pub(crate) fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// Refuses shapes that the kernels or the cache cannot take.
    pub(super) fn check(&self) -> Result<(), LoadError> {
        for attention in self.attentions() {
            let Attention { heads, kv_heads, head_dim, slides, .. } = *attention;
            let first = self.attentions().find(|first| first.slides == slides).unwrap_or(attention);
            if !(1..=MAX_HEAD_DIM).contains(&head_dim) {
                return unsupported(format!("head_dim {head_dim} is not from 1 to {MAX_HEAD_DIM}"));
            } else if !heads.is_multiple_of(kv_heads) {
                return unsupported(format!("{heads} attention heads cannot share {kv_heads} key-value heads evenly"));
            } else if first.kv_shape() != attention.kv_shape() {
                return unsupported("per_layer_config gives layers of one type different heads");
            } else if first.kv_source == KvSource::Shared {
                return unsupported("num_kv_shared_layers leaves a type of layer with no KV to share");
            }
            attention.rope.iter().try_for_each(|rope| rope.check(head_dim))?;
        }
        for layer in &self.layers {
            if let Mixer::DeltaNet(shape) | Mixer::Mamba2 { shape, .. } = layer.mixer
                && let Recurrence { heads, key_heads, .. } = shape
                && !heads.is_multiple_of(key_heads)
            {
                return unsupported(format!("{heads} recurrent heads cannot share {key_heads} keys evenly"));
            }
        }
        Ok(())
    }
}

impl Layer {
    /// A layer of `attention`, which slides if `kind` says so.
    pub(crate) fn attention(attention: &Attention, kind: LayerType, feed_forward: FeedForward) -> Self {
        let attention = Attention { slides: kind == LayerType::Sliding, ..attention.clone() };
        Self { mixer: Mixer::Attention(attention), feed_forward }
    }
}

impl Attention {
    /// Llama's full attention, with no biases.
    pub(crate) fn new(settings: &Settings<'_>, rope: Option<Rope>) -> Result<Self, LoadError> {
        let heads = settings.size("num_attention_heads")?;
        let head_dim = settings.optional_size("head_dim")?.unwrap_or(settings.size("hidden_size")? / heads);
        Ok(Self {
            heads,
            kv_heads: settings.optional_size("num_key_value_heads")?.unwrap_or(heads),
            head_dim,
            temperature: (head_dim as f32).sqrt(),
            slides: false,
            rope,
            qkv_bias: false,
            out_bias: false,
            head_norm: false,
            value_norm: false,
            kv_source: KvSource::Own,
            gated: false,
            sinks: false,
        })
    }

    /// Gives all four projections biases if `attention_bias` says so.
    pub(crate) fn with_biases(self, settings: &Settings<'_>) -> Result<Self, LoadError> {
        let bias = settings.flag("attention_bias")?;
        Ok(Self { qkv_bias: bias, out_bias: bias, ..self })
    }

    pub(crate) fn group(&self) -> CacheGroup {
        if self.slides { CacheGroup::Sliding } else { CacheGroup::Full }
    }

    pub(crate) fn kv_shape(&self) -> (usize, usize) {
        (self.kv_heads, self.head_dim)
    }
}

impl Mlp {
    /// With no biases, and as wide as the setting `width` says.
    pub(crate) fn new(settings: &Settings<'_>, width: &'static str) -> Result<Self, LoadError> {
        let name = settings.optional::<String>("hidden_activation")?;
        let activation = match name.map_or_else(|| settings.get("hidden_act"), Ok)?.as_str() {
            "silu" | "swish" => Activation::Silu,
            "gelu_pytorch_tanh" | "gelu_new" => Activation::Gelu,
            name => {
                return unsupported(format!("its activation is {name:?}, not \"silu\" or \"gelu_pytorch_tanh\""));
            }
        };
        Ok(Self { width: settings.size(width)?, activation, bias: false })
    }
}

impl Experts {
    /// Copies of `mlp`, of which each token uses as many as the setting `chosen` says, with weights that add up to 1.
    pub(crate) fn new(settings: &Settings<'_>, mlp: Mlp, chosen: &'static str) -> Result<Self, LoadError> {
        let count = settings.size(settings.spelling("num_local_experts", "num_experts"))?;
        match settings.size(chosen)? {
            many if many > count => unsupported(format!("{chosen} is {many}, and there are only {count} experts")),
            chosen => Ok(Self { count, chosen, renormalise: true, mlp, interleaved: false }),
        }
    }
}

impl Recurrence {
    /// The channels of all key heads.
    pub(crate) fn keys(&self) -> usize {
        self.key_heads * self.key_dim
    }

    /// The channels of all value heads.
    pub(crate) fn values(&self) -> usize {
        self.heads * self.value_dim
    }
}

impl From<Activation> for kvloom_kernels::Activation {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self::Silu,
            Activation::Gelu => Self::Gelu,
            Activation::ClampedSwish { alpha, limit } => Self::ClampedSwish { alpha, limit },
        }
    }
}
