//! From a decoder's description and its checkpoint to packed weights.
//!
//! Tensors go by Llama's names here, and a family lists those that it has otherwise. Matrices are packed in the order
//! in which a forward pass reads them.

mod feed_forward;
mod mixers;
mod stack;

use kvloom_cache::PerGroup;
use kvloom_kernels::{Cpu, Matrix, Packer, RmsNorm, Rotary, STRIP_ROWS, Strip, bf16};

use self::stack::Stack;
use super::converted::{Summary, add_to_checksum};
use super::weights::{Layer, LayerEmbeddings, LayerInput, Weights};
use crate::checkpoint::{Checkpoint, Slab};
use crate::config::{ModelConfig, layers};
use crate::digest::Digest;
use crate::error::LoadError;
use crate::precision::{Precision, Role};

pub(super) struct Loader<'a> {
    config: &'a ModelConfig,
    checkpoint: &'a Checkpoint,
    cpu: &'a mut Cpu,
    precision: Precision,
    packer: &'a mut Packer,
    /// Of all that it reads but the matrices.
    digest: Digest,
    /// Of the matrices as they are read.
    matrix_digest: Digest,
    /// Of the matrices as they are packed, if they may go to disk.
    checksum: Digest,
    /// The matrices packed so far.
    matrices: u64,
    /// The layers so far that store KV in each group.
    kv_layers: PerGroup<usize>,
    rotaries: Vec<Rotary>,
    state_len: usize,
    widest: usize,
}

impl<'a> Loader<'a> {
    pub(super) fn new(
        config: &'a ModelConfig,
        checkpoint: &'a Checkpoint,
        cpu: &'a mut Cpu,
        precision: Precision,
        packer: &'a mut Packer,
    ) -> Self {
        let (matrix_digest, checksum, matrices, kv_layers, rotaries, state_len, widest) = Default::default();
        let digest = Digest::of_settings(config);
        Self {
            config,
            checkpoint,
            cpu,
            precision,
            packer,
            digest,
            matrix_digest,
            checksum,
            matrices,
            kv_layers,
            rotaries,
            state_len,
            widest,
        }
    }

    /// Also gives the digest of all but the matrices, and what it has learnt from those.
    pub(super) fn load(mut self) -> Result<(Weights, Digest, Summary), LoadError> {
        let ModelConfig { vocab_size, hidden_size, tied_embeddings, ref decoder, .. } = *self.config;
        let layers =
            decoder.layers.iter().enumerate().map(|(index, layer)| self.layer(&format!("model.layers.{index}"), layer));
        let (layers, widest) = (layers.collect::<Result<_, _>>()?, self.widest);

        let embeddings = self.linear("model.embed_tokens", [vocab_size, hidden_size], false)?;
        // As in transformers, a stored head that differs from the embeddings overrules the config.
        let stored = !tied_embeddings || self.checkpoint.has("lm_head.weight");
        let head = match stored.then(|| self.linear("lm_head", [vocab_size, hidden_size], false)).transpose()? {
            Some(head) if !tied_embeddings || differ(&head, &embeddings).map_err(LoadError::Load)? => Some(head),
            _ => None,
        };
        let weights = Weights {
            layers,
            final_norm: self.norm("model.norm", hidden_size)?,
            head: self
                .pack(self.held_as(Role::Head, head.as_ref().unwrap_or(&embeddings).clone()))?
                .with_scale(decoder.logit_scale),
            embeddings: head.map(|_| self.pack(self.held_as(Role::Head, embeddings))).transpose()?,
            layer_embeddings: decoder.layer_inputs.map(|inputs| self.layer_embeddings(inputs)).transpose()?,
            rotaries: self.rotaries,
            state_len: self.state_len,
            widest,
        };
        self.checkpoint.refuse_untaken(decoder.layers.len())?;
        Ok((weights, self.digest, Summary { digest: self.matrix_digest.finish(), checksum: self.checksum.finish() }))
    }

    fn layer(&mut self, path: &str, layer: &layers::Layer) -> Result<Layer, LoadError> {
        let (hidden, decoder) = (self.config.hidden_size, &self.config.decoder);
        let (mixer_in, mixer, mixer_out) = self.mixer(path, &layer.mixer)?;
        let norm = |name: &str| self.norm(&format!("{path}.{name}_layernorm"), hidden);
        let (mixer_norm, between) = (norm("input")?, norm("post_attention")?);
        let (mixer_out_norm, feed_forward_norm, feed_forward_out_norm) = if decoder.output_norms {
            (Some(between), norm("pre_feedforward")?, Some(norm("post_feedforward")?))
        } else {
            (None, between, None)
        };
        Ok(Layer {
            mixer_norm,
            mixer_in: self.pack(mixer_in)?,
            mixer,
            mixer_out: self.pack(mixer_out)?.with_scale(decoder.residual_scale),
            mixer_out_norm,
            feed_forward_norm,
            feed_forward: self.feed_forward(path, layer.feed_forward)?,
            feed_forward_out_norm,
            input: decoder.layer_inputs.map(|inputs| self.layer_input(path, inputs)).transpose()?,
            scalar: if decoder.layer_scalars { self.floats(&format!("{path}.layer_scalar"), &[1])?[0] } else { 1.0 },
        })
    }

    fn layer_embeddings(&mut self, inputs: layers::LayerInputs) -> Result<LayerEmbeddings, LoadError> {
        let (hidden, width) = (self.config.hidden_size, self.config.decoder.layers.len() * inputs.width);
        let projection = self.linear("model.per_layer_model_projection", [width, hidden], false)?;
        Ok(LayerEmbeddings {
            table: self.pack(self.linear("model.embed_tokens_per_layer", [inputs.vocab_size, width], false)?)?,
            projection: self.pack(projection)?.with_scale((hidden as f32).sqrt().recip()),
            norm: self.norm("model.per_layer_projection_norm", inputs.width)?,
        })
    }

    fn layer_input(&mut self, path: &str, inputs: layers::LayerInputs) -> Result<LayerInput, LoadError> {
        let (hidden, width) = (self.config.hidden_size, inputs.width);
        Ok(LayerInput {
            gate: self.pack(self.linear(&format!("{path}.per_layer_input_gate"), [width, hidden], false)?)?,
            activation: inputs.activation.into(),
            projection: self.pack(self.linear(&format!("{path}.per_layer_projection"), [hidden, width], false)?)?,
            norm: self.norm(&format!("{path}.post_per_layer_input_norm"), hidden)?,
        })
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        self.checkpoint.floats(name, shape).inspect(|values| self.digest.add(name.as_bytes(), values))
    }

    fn norm(&self, module: &str, len: usize) -> Result<RmsNorm, LoadError> {
        let gain = self.floats(&format!("{module}.weight"), &[len])?;
        Ok(self.norm_with(gain.into_iter().map(|gain| gain + self.config.decoder.gain_offset).collect()))
    }

    fn norm_with(&self, gain: Vec<f32>) -> RmsNorm {
        RmsNorm { gain, epsilon: self.config.decoder.norm_epsilon }
    }

    /// A linear module's weights, of `[outputs, inputs]`.
    fn linear(&self, module: &str, shape: [usize; 2], bias: bool) -> Result<Slab, LoadError> {
        self.linear_as(Role::Input, module, shape, bias)
    }

    fn linear_as(&self, role: Role, module: &str, shape: [usize; 2], bias: bool) -> Result<Slab, LoadError> {
        let slab = self.held_as(role, self.checkpoint.slab(&format!("{module}.weight"), &shape)?);
        Ok(if bias { slab.with_bias(&self.floats(&format!("{module}.bias"), &shape[..1])?) } else { slab })
    }

    /// Two linear modules that have the same inputs, and may be stored one below the other as `both`.
    fn linear_pair(
        &self,
        [first, second, both]: [String; 3],
        outputs: [usize; 2],
        bias: bool,
    ) -> Result<[Slab; 2], LoadError> {
        let (get, has) = (
            |module, rows| self.linear(module, [rows, self.config.hidden_size], bias),
            |module| self.checkpoint.has(&format!("{module}.weight")),
        );
        if has(&both) && !has(&first) {
            return Ok(get(&both, outputs[0] + outputs[1])?.split(outputs));
        }
        Ok([get(&first, outputs[0])?, get(&second, outputs[1])?])
    }

    /// Gives a slab the format that the model's precision has for `role`.
    fn held_as(&self, role: Role, mut slab: Slab) -> Slab {
        slab.format = self.precision.format(role).unwrap_or(slab.format);
        slab
    }

    fn pack(&mut self, stack: impl Into<Stack>) -> Result<Matrix, LoadError> {
        let stack = stack.into();
        let (index, digest, shape) = (self.matrices, &self.matrix_digest, stack.shape());
        self.matrices += 1;
        self.widest = self.widest.max(shape.0).max(shape.1);
        let read = |strip: usize, mut into: Strip<'_>| {
            stack.read(strip * STRIP_ROWS, &mut into)?;
            digest.add(bytemuck::bytes_of(&[index, strip as u64]), into.bytes());
            Ok(())
        };
        let matrix = self.packer.pack(self.cpu, shape, |rows| stack.format(rows), read).map_err(LoadError::Load)?;
        if self.precision == Precision::Int4 {
            add_to_checksum(&self.checksum, &mut self.cpu.pool, index, &matrix);
        }
        Ok(match stack.bias() {
            Some(bias) => matrix.with_bias(&bias),
            None => matrix,
        })
    }
}

fn differ(one: &Slab, other: &Slab) -> std::io::Result<bool> {
    for (one, other) in one.chunks(STRIP_ROWS).zip(other.chunks(STRIP_ROWS)) {
        let mut values = [&one, &other].map(|slab| vec![bf16::ZERO; slab.rows * slab.columns]);
        one.read(0, Strip::Bf16(&mut values[0]))?;
        other.read(0, Strip::Bf16(&mut values[1]))?;
        if values[0] != values[1] {
            return Ok(true);
        }
    }
    Ok(false)
}
