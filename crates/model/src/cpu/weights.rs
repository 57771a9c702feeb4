//! A checkpoint's tensors, fused and packed for the kernels.

use std::io;
use std::path::PathBuf;

use kvloom_kernels::{Cpu, HeadNorm, HeadTuning, Isa, KvShape, Matrix, Precision, STRIP_ROWS, bf16};

use crate::checkpoint::{Checkpoint, Tensor};
use crate::config::ModelConfig;
use crate::digest::Digest;
use crate::error::LoadError;

/// How a model is computed.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    pub isa: Isa,
    pub precision: Precision,
}

impl From<Isa> for Arithmetic {
    fn from(isa: Isa) -> Self {
        Self { isa, precision: Precision::default() }
    }
}

/// A model's weights, ready to run. Any number of engines can share one.
pub struct CpuModel {
    config: ModelConfig,
    arithmetic: Arithmetic,
    digest: u64,
    pub(super) layers: Vec<Layer>,
    pub(super) final_norm: Vec<f32>,
    pub(super) head: Matrix,
    /// `None` when the head's rows are the embeddings.
    embeddings: Option<Matrix>,
}

pub(super) struct Layer {
    pub(super) attention_norm: Vec<f32>,
    pub(super) qkv: Matrix,
    pub(super) tuning: HeadTuning,
    pub(super) attention_out: Matrix,
    pub(super) mlp_norm: Vec<f32>,
    pub(super) gate_up: Matrix,
    pub(super) down: Matrix,
}

impl CpuModel {
    /// Reads and packs the safetensors `files` on `threads` threads.
    pub fn load(
        config: ModelConfig,
        files: &[PathBuf],
        arithmetic: impl Into<Arithmetic>,
        threads: usize,
    ) -> Result<Self, LoadError> {
        let arithmetic = arithmetic.into();
        let checkpoint = Checkpoint::open(files)?;
        let sources = sources(&config, &checkpoint)?;
        let shapes: Vec<_> = sources.iter().map(Source::shape).collect();
        let mut cpu = Cpu::new(arithmetic.isa, threads).map_err(LoadError::Load)?;
        let digest = Digest::default();
        digest.add(b"heads", &[config.heads, config.kv_heads, config.head_dim].map(|count| count as u64));
        digest.add(b"constants", &[config.norm_epsilon, config.rope_theta]);
        if config.rope_scaling.is_some() {
            digest.add(b"frequencies", &config.rope_frequencies());
        }
        let packed = Matrix::pack_all(&mut cpu, arithmetic.precision, &shapes, |matrix, strip, into| {
            sources[matrix].read(strip, into)?;
            digest.add(bytemuck::bytes_of(&[matrix as u64, strip as u64]), into);
            Ok(())
        });
        let mut matrices = packed.map_err(LoadError::Load)?.into_iter();
        let mut next = || matrices.next().expect("a matrix for each source");

        let vector = |name: String, len: usize| {
            let values = checkpoint.tensor(&name, &[len])?.read_f32(0, len);
            values.inspect(|values| digest.add(name.as_bytes(), values)).map_err(LoadError::Load)
        };
        let norm = |name: String| vector(name, config.hidden_size);
        let layer = |index| {
            Ok(Layer {
                attention_norm: norm(format!("model.layers.{index}.input_layernorm.weight"))?,
                mlp_norm: norm(format!("model.layers.{index}.post_attention_layernorm.weight"))?,
                tuning: tuning(&config, |name, len| vector(format!("model.layers.{index}.self_attn.{name}"), len))?,
                qkv: next(),
                attention_out: next(),
                gate_up: next(),
                down: next(),
            })
        };
        let layers = (0..config.layers).map(layer).collect::<Result<_, LoadError>>()?;
        let (final_norm, head) = (norm("model.norm.weight".into())?, next());
        Ok(Self { config, arithmetic, digest: digest.finish(), layers, final_norm, head, embeddings: matrices.next() })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn isa(&self) -> Isa {
        self.arithmetic.isa
    }

    pub fn precision(&self) -> Precision {
        self.arithmetic.precision
    }

    /// Covers every weight and setting that KV depends on, and not the model's name or path.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The memory that one KV block of `block_size` tokens takes.
    pub fn block_bytes(&self, block_size: usize) -> usize {
        self.kv_shape(block_size).block_bytes()
    }

    pub(super) fn kv_shape(&self, block_size: usize) -> KvShape {
        KvShape { layers: self.config.layers, heads: self.config.kv_heads, head_dim: self.config.head_dim, block_size }
    }

    pub(super) fn embed(&self, token: u32, into: &mut [f32]) {
        self.embeddings.as_ref().unwrap_or(&self.head).read_row(self.isa(), token as usize, into);
    }
}

/// `vector` reads one of a layer's attention tensors, of the given length.
fn tuning(
    config: &ModelConfig,
    vector: impl Fn(&str, usize) -> Result<Vec<f32>, LoadError>,
) -> Result<HeadTuning, LoadError> {
    let (dim, mut tuning) = (config.head_dim, HeadTuning::default());
    if config.family.qkv_bias {
        let (queries, keys) = (config.heads * dim, config.kv_heads * dim);
        let parts = [vector("q_proj.bias", queries)?, vector("k_proj.bias", keys)?, vector("v_proj.bias", keys)?];
        tuning.bias = Some(parts.concat());
    }
    if config.family.head_norm {
        let (queries, keys) = (vector("q_norm.weight", dim)?, vector("k_norm.weight", dim)?);
        tuning.norm = Some(HeadNorm { queries, keys, epsilon: config.norm_epsilon });
    }
    Ok(tuning)
}

/// Every matrix, in the order in which a forward pass reads them.
fn sources(config: &ModelConfig, checkpoint: &Checkpoint) -> Result<Vec<Source>, LoadError> {
    let (hidden, inner) = (config.hidden_size, config.intermediate_size);
    let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
    let mut sources = Vec::new();
    for layer in 0..config.layers {
        let get = |name, rows, columns| {
            checkpoint.tensor(&format!("model.layers.{layer}.{name}_proj.weight"), &[rows, columns])
        };
        sources.extend([
            Source::Stacked(vec![
                get("self_attn.q", queries, hidden)?,
                get("self_attn.k", keys, hidden)?,
                get("self_attn.v", keys, hidden)?,
            ]),
            Source::Stacked(vec![get("self_attn.o", hidden, queries)?]),
            Source::Alternating([get("mlp.gate", inner, hidden)?, get("mlp.up", inner, hidden)?]),
            Source::Stacked(vec![get("mlp.down", hidden, inner)?]),
        ]);
    }
    let untied_head = (!config.tied_embeddings).then_some("lm_head.weight");
    for name in untied_head.into_iter().chain(["model.embed_tokens.weight"]) {
        sources.push(Source::Stacked(vec![checkpoint.tensor(name, &[config.vocab_size, hidden])?]));
    }
    Ok(sources)
}

/// The tensors that make up one packed matrix.
enum Source {
    /// One below another. All but the last have whole strips.
    Stacked(Vec<Tensor>),
    /// A strip of each in turn.
    Alternating([Tensor; 2]),
}

impl Source {
    fn shape(&self) -> (usize, usize) {
        match self {
            Self::Stacked(tensors) => (tensors.iter().map(|tensor| tensor.shape[0]).sum(), tensors[0].shape[1]),
            Self::Alternating([first, _]) => (2 * first.shape[0].next_multiple_of(STRIP_ROWS), first.shape[1]),
        }
    }

    fn read(&self, strip: usize, into: &mut [bf16]) -> io::Result<()> {
        let (tensors, mut row) = match self {
            Self::Stacked(tensors) => (&tensors[..], strip * STRIP_ROWS),
            Self::Alternating(tensors) => (&tensors[strip % 2..], strip / 2 * STRIP_ROWS),
        };
        for tensor in tensors {
            let (rows, columns) = (tensor.shape[0], tensor.shape[1]);
            if row < rows {
                let count = into.len().min((rows - row) * columns);
                return tensor.read_bf16(row * columns, &mut into[..count]);
            }
            row -= rows;
        }
        unreachable!("the strip lies within the shape")
    }
}
