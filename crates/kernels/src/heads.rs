//! What one attention layer does with its heads, beyond the shape of its KV.

use std::f32::consts::LOG2_E;

use crate::kv::KvShape;
use crate::norm::RmsNorm;

/// A row of a batch holds a token's query heads, then its key heads and value heads if the layer makes its own, then
/// its gates if it has any. Every head is padded with zeros to [`KvShape::head_dim`].
#[derive(Clone)]
pub struct Heads {
    /// The number of query heads.
    pub count: usize,
    /// What the product of a query and a key is divided by.
    pub temperature: f32,
    /// The most tokens that a query attends to, its own included.
    pub window: usize,
    /// These are applied to each head before the rotation.
    pub query_norm: Option<RmsNorm>,
    pub key_norm: Option<RmsNorm>,
    pub value_norm: Option<RmsNorm>,
    /// For each query head, the score of a token that is always in view and has no value.
    pub sinks: Option<Vec<f32>>,
    /// Whether each output is multiplied by the sigmoid of a gate.
    pub gated: bool,
}

impl Heads {
    /// Plain attention over the whole context.
    pub fn new(count: usize, head_dim: usize) -> Self {
        Self {
            count,
            temperature: (head_dim as f32).sqrt(),
            window: usize::MAX,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            sinks: None,
            gated: false,
        }
    }

    /// The query heads for each KV head.
    pub(crate) fn sharing(&self, shape: KvShape) -> usize {
        assert!(self.count.is_multiple_of(shape.heads), "query heads share KV heads evenly");
        self.count / shape.heads
    }

    /// The factor on a query that makes its scores come out in powers of two.
    #[inline(always)]
    pub(crate) fn scale(&self) -> f32 {
        LOG2_E / self.temperature
    }

    /// The first position that the query at `position` attends to.
    #[inline(always)]
    pub(crate) fn horizon(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }
}
