//! A decoder's weights, fused and packed for the kernels.

use kvloom_cache::CacheGroup;
use kvloom_kernels::{Activation, Convolution, Heads, Matrix, RmsNorm, Rotary, Scan, TopK};

pub(super) struct Weights {
    pub(super) layers: Vec<Layer>,
    pub(super) final_norm: RmsNorm,
    pub(super) head: Matrix,
    /// `None` when the head's rows are the embeddings.
    pub(super) embeddings: Option<Matrix>,
    pub(super) layer_embeddings: Option<LayerEmbeddings>,
    /// The different rotations among the layers.
    pub(super) rotaries: Vec<Rotary>,
    /// The floats in the state of all recurrent layers.
    pub(super) state_len: usize,
    /// The most inputs or outputs of any layer's product.
    pub(super) widest: usize,
}

pub(super) struct Layer {
    pub(super) mixer_norm: RmsNorm,
    /// Gives the rows that the mixer works on.
    pub(super) mixer_in: Matrix,
    pub(super) mixer: Mixer,
    pub(super) mixer_out: Matrix,
    pub(super) mixer_out_norm: Option<RmsNorm>,
    pub(super) feed_forward_norm: RmsNorm,
    pub(super) feed_forward: FeedForward,
    pub(super) feed_forward_out_norm: Option<RmsNorm>,
    pub(super) input: Option<LayerInput>,
    /// Multiplies the residual at the end of the layer.
    pub(super) scalar: f32,
}

pub(super) enum Mixer {
    Attention(Attention),
    Recurrent(Recurrent),
}

pub(super) struct Attention {
    pub(super) heads: Heads,
    /// An index into [`Weights::rotaries`].
    pub(super) rotary: usize,
    pub(super) group: CacheGroup,
    /// The place of its KV among the layers in a block of its group.
    pub(super) kv_layer: usize,
    /// False if an earlier layer has stored that KV.
    pub(super) stores: bool,
}

/// Its state is the convolution's and then the scan's.
pub(super) struct Recurrent {
    pub(super) convolution: Convolution,
    pub(super) scan: Option<Scan>,
    /// Where its state starts in a block, in floats.
    pub(super) offset: usize,
}

pub(super) enum FeedForward {
    Dense(Mlp),
    /// With a `shared` expert that every token uses. If the router has a row beyond the experts', it gates that one.
    Experts {
        experts: Experts,
        shared: Option<Mlp>,
    },
    Parallel(Box<Parallel>),
}

pub(super) struct Mlp {
    pub(super) gate_up: Matrix,
    pub(super) activation: Activation,
    pub(super) down: Matrix,
}

pub(super) struct Experts {
    pub(super) router: Matrix,
    pub(super) rule: TopK,
    pub(super) mlps: Vec<Mlp>,
}

/// An MLP and experts side by side.
pub(super) struct Parallel {
    pub(super) mlp: Mlp,
    pub(super) mlp_out_norm: RmsNorm,
    pub(super) router_norm: RmsNorm,
    pub(super) experts_norm: RmsNorm,
    pub(super) experts: Experts,
    pub(super) experts_out_norm: RmsNorm,
}

/// Makes a token's inputs for all layers, from a table and from its embedding.
pub(super) struct LayerEmbeddings {
    pub(super) table: Matrix,
    pub(super) projection: Matrix,
    pub(super) norm: RmsNorm,
}

/// Adds a layer's own input to the residual.
pub(super) struct LayerInput {
    pub(super) gate: Matrix,
    pub(super) activation: Activation,
    pub(super) projection: Matrix,
    pub(super) norm: RmsNorm,
}

impl Layer {
    pub(super) fn attention(&self) -> Option<&Attention> {
        match &self.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Recurrent(_) => None,
        }
    }

    /// Whether it leaves anything in the cache.
    pub(super) fn caches(&self) -> bool {
        self.attention().is_none_or(|attention| attention.stores)
    }

    pub(super) fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward {
            FeedForward::Dense(_) => None,
            FeedForward::Experts { experts, .. } => Some(experts),
            FeedForward::Parallel(parallel) => Some(&parallel.experts),
        }
    }
}
