//! The precisions that a model's weights can have and the memory that they will take, known before any is read.

use super::ModelConfig;
use super::layers::{Experts, FeedForward, KvSource, Layer, Mixer, Mlp};
use super::settings::unsupported;
use crate::error::LoadError;
use crate::precision::Precision;

impl ModelConfig {
    /// Whether it is a GGUF file with quantized tensors, which stay as they are.
    pub fn is_quantized(&self) -> bool {
        self.gguf.is_some_and(|gguf| gguf.quantized_bytes.is_some())
    }

    /// Refuses to quantize weights a second time.
    pub fn check_precision(&self, precision: Precision) -> Result<(), LoadError> {
        if self.is_quantized() && precision != Precision::Bf16 {
            return unsupported("its GGUF file is quantized already, and runs as it is: leave out --quantization");
        }
        Ok(())
    }

    /// Good to a few percent.
    pub fn weight_bytes(&self, precision: Precision) -> u64 {
        let layer_inputs = self.decoder.layer_inputs.map_or(0.0, |inputs| {
            (self.decoder.layers.len() * inputs.width) as f64 * (inputs.vocab_size + 3 * self.hidden_size) as f64
        });
        let vocabularies = if self.tied_embeddings { 1.0 } else { 2.0 };
        let rows = self.decoder.layers.iter().map(|layer| self.rows(layer)).sum::<f64>();
        let weights = (rows + vocabularies * self.vocab_size as f64) * self.hidden_size as f64 + layer_inputs;
        self.gguf.and_then(|gguf| gguf.quantized_bytes).unwrap_or((weights * precision.bits() / 8.0) as u64)
    }

    /// A layer's weights, in vectors as wide as the model.
    fn rows(&self, layer: &Layer) -> f64 {
        let mixer = match layer.mixer {
            Mixer::Attention(ref attention) => {
                let kv_heads = if attention.kv_source == KvSource::Shared { 0 } else { 2 * attention.kv_heads };
                ((2 + usize::from(attention.gated)) * attention.heads + kv_heads) * attention.head_dim
            }
            Mixer::ShortConvolution { .. } => 4 * self.hidden_size,
            Mixer::DeltaNet(shape) | Mixer::Mamba2 { shape, .. } => {
                2 * (shape.keys() + shape.heads) + 3 * shape.values()
            }
        };
        let dense = |mlp: Mlp| 3 * mlp.width;
        let sparse = |experts: Experts| experts.count * (1 + dense(experts.mlp));
        let feed_forward = match layer.feed_forward {
            FeedForward::Dense(mlp) => dense(mlp),
            FeedForward::Experts(experts) => sparse(experts),
            FeedForward::SharedExpert { experts, shared: mlp, .. } | FeedForward::Parallel(mlp, experts) => {
                sparse(experts) + dense(mlp)
            }
        };
        (mixer + feed_forward) as f64
    }
}
