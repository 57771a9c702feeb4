//! A text encoder's tensors, fused and packed for the kernels.

use std::path::PathBuf;

use kvloom_kernels::{Isa, LayerNorm};

use super::PoolingConfig;
use crate::checkpoint::Checkpoint;
use crate::digest::Digest;
use crate::encoder::{Layer, Linear, pack};
use crate::error::LoadError;

/// The stacks of a layer's matrices, in the order of [`Layer`]'s.
const STACKS: [&[&str]; 4] = [
    &["attention.self.query", "attention.self.key", "attention.self.value"],
    &["attention.output.dense"],
    &["intermediate.dense"],
    &["output.dense"],
];

/// A text encoder's weights, ready to run.
pub struct PoolingModel {
    config: PoolingConfig,
    pub(super) isa: Isa,
    /// These three have a row for each token id, position and segment.
    pub(super) words: Vec<f32>,
    pub(super) positions: Vec<f32>,
    pub(super) segments: Vec<f32>,
    pub(super) input_norm: LayerNorm,
    /// Each normalises after its attention and after its MLP.
    pub(super) layers: Vec<Layer>,
    /// A reranker's two last products, with a tanh between them. They see one row for each input, so they stay in f32.
    pub(super) classifier: Option<[Dense; 2]>,
}

pub(super) struct Dense {
    pub(super) weights: Vec<f32>,
    pub(super) bias: Vec<f32>,
}

impl PoolingModel {
    /// Reads and packs the safetensors `files` on `threads` threads.
    pub fn load(config: PoolingConfig, files: &[PathBuf], isa: Isa, threads: usize) -> Result<Self, LoadError> {
        let (checkpoint, hidden, inner) = (Checkpoint::open(files)?, config.hidden_size, config.intermediate_size);
        let has_words = |prefix: &&str| checkpoint.has(&format!("{prefix}embeddings.word_embeddings.weight"));
        let prefix = ["bert.", "roberta."].into_iter().find(has_words).unwrap_or_default();
        let floats = |name: &str, shape: &[usize]| checkpoint.floats(&format!("{prefix}{name}"), shape);
        let table = |name: &str, rows| floats(&format!("embeddings.{name}_embeddings.weight"), &[rows, hidden]);
        let norm = |name: &str| {
            // The first BERT checkpoints have TensorFlow's names.
            let part = |new, old| {
                let has_old = checkpoint.has(&format!("{prefix}{name}.LayerNorm.{old}"));
                floats(&format!("{name}.LayerNorm.{}", if has_old { old } else { new }), &[hidden])
            };
            Ok::<_, LoadError>(LayerNorm {
                gain: part("weight", "gamma")?,
                bias: part("bias", "beta")?,
                epsilon: config.norm_epsilon,
            })
        };
        let (mut sources, mut biases) = (Vec::new(), Vec::new());
        for layer in 0..config.layers {
            for (stack, shape) in
                STACKS.iter().zip([[hidden, hidden], [hidden, hidden], [inner, hidden], [hidden, inner]])
            {
                let names = || stack.iter().map(|name| format!("{prefix}encoder.layer.{layer}.{name}"));
                sources.push(
                    names().map(|name| checkpoint.tensor(&(name + ".weight"), &shape)).collect::<Result<_, _>>()?,
                );
                let parts = names().map(|name| checkpoint.floats(&(name + ".bias"), &shape[..1]));
                biases.push(parts.collect::<Result<Vec<_>, _>>()?.concat());
            }
        }
        let mut linears = pack(&sources, &Digest::default(), isa, threads)?.into_iter().zip(biases);
        let layer = |index| {
            let [qkv, attention_out, up, down] = STACKS.map(|_| {
                let (weights, bias) = linears.next().expect("a matrix for each stack");
                Linear { weights, bias }
            });
            let attention_norm = norm(&format!("encoder.layer.{index}.attention.output"))?;
            Ok(Layer {
                attention_norm,
                qkv,
                attention_out,
                mlp_norm: norm(&format!("encoder.layer.{index}.output"))?,
                up,
                down,
            })
        };
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_, LoadError>>()?,
            words: table("word", config.vocab_size)?,
            positions: table("position", config.positions)?,
            segments: table("token_type", config.segments)?,
            input_norm: norm("embeddings")?,
            classifier: config.reranks().then(|| classifier(&checkpoint, hidden)).transpose()?,
            isa,
            config,
        })
    }

    pub fn config(&self) -> &PoolingConfig {
        &self.config
    }
}

fn classifier(checkpoint: &Checkpoint, hidden: usize) -> Result<[Dense; 2], LoadError> {
    let is_roberta = checkpoint.has("classifier.dense.weight");
    let [first, last] =
        if is_roberta { ["classifier.dense", "classifier.out_proj"] } else { ["bert.pooler.dense", "classifier"] };
    let dense = |name, rows| {
        let weights = checkpoint.floats(&format!("{name}.weight"), &[rows, hidden])?;
        Ok::<_, LoadError>(Dense { weights, bias: checkpoint.floats(&format!("{name}.bias"), &[rows])? })
    };
    Ok([dense(first, hidden)?, dense(last, 1)?])
}
