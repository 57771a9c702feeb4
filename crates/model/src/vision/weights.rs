//! An image encoder's tensors, fused and packed for the kernels.

use std::path::PathBuf;

use kvloom_kernels::{Isa, LayerNorm, Matrix};

use super::VisionConfig;
use crate::checkpoint::{Checkpoint, Tensor};
use crate::digest::Digest;
use crate::encoder::{Layer, Linear, pack};
use crate::error::LoadError;

const PREFIX: &str = "model.vision_model";
const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];

/// An image encoder's weights, ready to run. Any number of encoders can share one.
pub struct VisionModel {
    config: VisionConfig,
    pub(super) isa: Isa,
    digest: u64,
    pub(super) patch: Linear,
    /// A row for each patch, line by line.
    pub(super) positions: Vec<f32>,
    pub(super) layers: Vec<Layer>,
    pub(super) final_norm: LayerNorm,
    pub(super) projection: Matrix,
}

impl VisionModel {
    /// Reads and packs the encoder in the safetensors `files` on `threads` threads.
    pub fn load(config: VisionConfig, files: &[PathBuf], isa: Isa, threads: usize) -> Result<Self, LoadError> {
        let checkpoint = Checkpoint::open(files)?;
        let digest = Digest::default();
        digest.add(b"config", format!("{config:?}").as_bytes());
        let mut matrices = pack(&sources(&config, &checkpoint)?, &digest, isa, threads)?.into_iter();
        let mut next = || matrices.next().expect("a matrix for each source");

        let hidden = config.hidden_size;
        let floats = |name: &str, shape: &[usize]| {
            checkpoint.floats(&format!("{PREFIX}.{name}"), shape).inspect(|values| digest.add(name.as_bytes(), values))
        };
        let norm = |name: &str| {
            let [gain, bias] = ["weight", "bias"].map(|part| floats(&format!("{name}.{part}"), &[hidden]));
            Ok::<_, LoadError>(LayerNorm { gain: gain?, bias: bias?, epsilon: config.norm_epsilon })
        };
        let patch = Linear { weights: next(), bias: floats("embeddings.patch_embedding.bias", &[hidden])? };
        let layer = |index| {
            let mut linear = |names: &[&str], outputs| {
                let biases =
                    names.iter().map(|name| floats(&format!("encoder.layers.{index}.{name}.bias"), &[outputs]));
                Ok::<_, LoadError>(Linear { weights: next(), bias: biases.collect::<Result<Vec<_>, _>>()?.concat() })
            };
            Ok(Layer {
                attention_norm: norm(&format!("encoder.layers.{index}.layer_norm1"))?,
                mlp_norm: norm(&format!("encoder.layers.{index}.layer_norm2"))?,
                qkv: linear(&QKV, hidden)?,
                attention_out: linear(&["self_attn.out_proj"], hidden)?,
                up: linear(&["mlp.fc1"], config.intermediate_size)?,
                down: linear(&["mlp.fc2"], hidden)?,
            })
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_, LoadError>>()?;
        let positions = floats("embeddings.position_embedding.weight", &[config.patches(), hidden])?;
        let (final_norm, projection) = (norm("post_layernorm")?, next());
        Ok(Self { config, isa, digest: digest.finish(), patch, positions, layers, final_norm, projection })
    }

    pub fn config(&self) -> &VisionConfig {
        &self.config
    }

    /// Covers every weight and setting that a tile's embeddings depend on.
    pub fn digest(&self) -> u64 {
        self.digest
    }
}

/// For each matrix, in the order of use, the tensors of one shape that are stacked to make it.
fn sources(config: &VisionConfig, checkpoint: &Checkpoint) -> Result<Vec<Vec<Tensor>>, LoadError> {
    let (hidden, inner, patch) = (config.hidden_size, config.intermediate_size, config.patch_size);
    let get = |name: &str, shape: &[usize]| checkpoint.tensor(&format!("{PREFIX}.{name}.weight"), shape);
    let mut sources = vec![vec![get("embeddings.patch_embedding", &[hidden, 3, patch, patch])?]];
    for layer in 0..config.layers {
        let get = |name, rows, columns| get(&format!("encoder.layers.{layer}.{name}"), &[rows, columns]);
        sources.extend([
            QKV.iter().map(|name| get(*name, hidden, hidden)).collect::<Result<_, _>>()?,
            vec![get("self_attn.out_proj", hidden, hidden)?],
            vec![get("mlp.fc1", inner, hidden)?],
            vec![get("mlp.fc2", hidden, inner)?],
        ]);
    }
    let shape = [config.output_size, hidden * config.merge.pow(2)];
    sources.push(vec![checkpoint.tensor("model.connector.modality_projection.proj.weight", &shape)?]);
    Ok(sources)
}
