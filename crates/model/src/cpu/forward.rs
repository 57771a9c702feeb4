//! The decoder's forward pass.

use std::io;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use kvloom_cache::{CacheGroup, CacheShape};
use kvloom_kernels::{Cpu, Matrix, Operands, Output, RmsNorm, Rotations, Rows, Slot};

use super::CpuModel;
use super::feed_forward::Grouped;
use super::memory::Memory;
use super::passes::{PASS_ROWS, Pass, Piece, passes};
use super::weights::{Layer, LayerInput, Mixer};
use crate::backend::{Backend, BlockMemory, Chunk, ForwardError, LogitsRow, LogitsSink, Model, Place};

/// The most rows of logits that exist at once.
const LOGIT_ROWS: usize = 24;

/// Runs a [`CpuModel`] on its own threads, over its own blocks. An activation takes memory only if the model uses it.
pub(super) struct CpuBackend {
    model: Arc<CpuModel>,
    shape: CacheShape,
    pub(super) cpu: Cpu,
    pub(super) memory: Memory,
    /// One for each of the model's rotaries.
    pub(super) rotations: Vec<Rotations>,
    pub(super) residual: Rows,
    pub(super) normed: Operands,
    /// What a mixer works on: queries, keys and values, or their like.
    pub(super) projected: Rows,
    /// The input of the product that ends a mixer or an MLP.
    pub(super) inner: Operands,
    /// An output that is not yet ready to join the residual.
    pub(super) branch: Rows,
    pub(super) grouped: Grouped,
    layer_inputs: Rows,
    logits: Rows,
}

impl CpuBackend {
    pub(super) fn new(model: Arc<CpuModel>, threads: usize, block_size: usize, cache_bytes: usize) -> io::Result<Self> {
        let (config, weights) = (model.config(), &model.weights);
        let layer_inputs = weights.layer_embeddings.as_ref().map_or(0, |embeddings| embeddings.table.columns());
        Ok(Self {
            shape: model.cache_shape(block_size),
            cpu: Cpu::new(model.isa(), threads)?,
            memory: Memory::new(&model, block_size, cache_bytes)?,
            rotations: weights.rotaries.iter().cloned().map(Rotations::new).collect(),
            residual: Rows::new(PASS_ROWS, config.hidden_size)?,
            normed: Operands::new(PASS_ROWS, config.hidden_size)?,
            projected: Rows::new(PASS_ROWS, weights.widest)?,
            inner: Operands::new(PASS_ROWS, weights.widest)?,
            branch: Rows::new(PASS_ROWS, config.hidden_size)?,
            grouped: Grouped::new(&model)?,
            layer_inputs: Rows::new(PASS_ROWS, layer_inputs)?,
            logits: Rows::new(LOGIT_ROWS, config.vocab_size)?,
            model,
        })
    }

    fn pass(&mut self, mut pass: Pass<'_>, sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        let model = Arc::clone(&self.model);
        let layers = &model.weights.layers;
        // After the last layer that stores or reports anything, only the rows that need logits have work left.
        let reports = pass.pieces.iter().any(|piece| piece.chunk.received.is_some());
        let last_needed = layers.iter().rposition(|layer| reports || layer.caches());
        self.embed(&pass)?;

        for (index, layer) in layers.iter().enumerate() {
            self.cpu.rms_norm(&self.residual, 0..pass.rows(), &layer.mixer_norm, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.mixer_in, Output::Store(&mut self.projected));
            match &layer.mixer {
                Mixer::Attention(attention) => {
                    // The whole pass writes before any of it reads, so a sequence can use blocks that another is filling.
                    self.store_kv(index, attention, &pass);
                    if Some(index) == last_needed {
                        self.keep_logit_rows(&mut pass);
                    } else if let Some(kept) = pass.keep_deeper_than(index) {
                        self.move_to_front(kept);
                        self.set_positions(&pass);
                    }
                    self.attend(attention, &pass);
                }
                Mixer::Recurrent(recurrent) => self.recur(recurrent, &pass),
            }
            self.add_product(&layer.mixer_out, layer.mixer_out_norm.as_ref(), pass.rows());
            if Some(index) == last_needed && layer.attention().is_none() {
                self.keep_logit_rows(&mut pass);
            }
            if pass.rows() == 0 {
                break;
            }
            self.cpu.rms_norm(&self.residual, 0..pass.rows(), &layer.feed_forward_norm, &mut self.normed);
            self.feed_forward(layer, pass.rows());
            self.finish_layer(layer, index, pass.rows());
        }

        self.deliver_logits(&pass.names(), sink);
        Ok(())
    }

    /// Starts a row for each token.
    fn embed(&mut self, pass: &Pass<'_>) -> Result<(), ForwardError> {
        let tokens: Vec<u32> = pass.tokens().collect();
        self.residual.for_each(&mut self.cpu.pool, tokens.len(), 4, |row, into| self.model.embed(tokens[row], into));
        for Piece { chunk, rows, .. } in &pass.pieces {
            for (row, &position) in rows.clone().zip(chunk.positions) {
                if let Some(input) = chunk.overrides.map_or(Ok(None), |overrides| overrides.at(position))? {
                    input.convert_to_f32_slice(self.residual.row_mut(row));
                }
            }
        }
        if let Some(embeddings) = &self.model.weights.layer_embeddings {
            self.cpu.to_operands(&mut self.residual, tokens.len(), embeddings.projection.columns(), &mut self.normed);
            self.cpu.matmul(&self.normed, &embeddings.projection, Output::Store(&mut self.layer_inputs));
            self.cpu.mix_layer_inputs(&mut self.layer_inputs, &tokens, &embeddings.table, &embeddings.norm);
        }
        self.set_positions(pass);
        Ok(())
    }

    fn set_positions(&mut self, pass: &Pass<'_>) {
        self.rotations.iter_mut().for_each(|rotations| rotations.set_positions(pass.positions()));
    }

    /// Adds the product of `inner` and `weights` to the residual, through `norm` if there is one.
    pub(super) fn add_product(&mut self, weights: &Matrix, norm: Option<&RmsNorm>, rows: usize) {
        let Some(norm) = norm else { return self.cpu.matmul(&self.inner, weights, Output::Add(&mut self.residual)) };
        self.cpu.matmul(&self.inner, weights, Output::Store(&mut self.branch));
        self.cpu.add_normed(&self.branch, rows, norm, &mut self.residual);
    }

    /// Adds the layer's own input and applies its scalar, in a model that has these.
    fn finish_layer(&mut self, layer: &Layer, index: usize, rows: usize) {
        if let Some(LayerInput { gate, activation, projection, norm }) = &layer.input {
            self.cpu.to_operands(&mut self.residual, rows, gate.columns(), &mut self.normed);
            self.cpu.matmul(&self.normed, gate, Output::Store(&mut self.projected));
            self.cpu.gate_layer_inputs(
                &mut self.projected,
                rows,
                (&self.layer_inputs, index),
                *activation,
                &mut self.inner,
            );
            self.add_product(projection, Some(norm), rows);
        }
        if layer.scalar != 1.0 {
            self.residual
                .for_each(&mut self.cpu.pool, rows, 16, |_, row| row.iter_mut().for_each(|x| *x *= layer.scalar));
        }
    }

    /// Moves the rows that need logits to the front, and drops the others.
    fn keep_logit_rows(&mut self, pass: &mut Pass<'_>) {
        self.move_to_front(pass.keep_logit_rows());
        if !self.model.weights.layers.iter().all(Layer::caches) {
            self.set_positions(pass);
        }
    }

    fn move_to_front(&mut self, kept: Vec<usize>) {
        for (to, from) in kept.into_iter().enumerate().filter(|(to, from)| to != from) {
            for rows in [&mut self.residual, &mut self.projected, &mut self.layer_inputs] {
                rows.copy_row(from, to);
            }
        }
    }

    fn deliver_logits(&mut self, rows: &[LogitsRow], sink: &LogitsSink<'_>) {
        let (weights, cap, isa) = (&self.model.weights, self.model.config().decoder.logit_cap, self.cpu.isa);
        for (first, rows) in (0..).step_by(LOGIT_ROWS).zip(rows.chunks(LOGIT_ROWS)) {
            self.cpu.rms_norm(&self.residual, first..first + rows.len(), &weights.final_norm, &mut self.normed);
            self.cpu.matmul(&self.normed, &weights.head, Output::Store(&mut self.logits));
            self.logits.for_each(&mut self.cpu.pool, rows.len(), 1, |row, logits| {
                if let Some(cap) = cap {
                    isa.soft_cap(logits, cap);
                }
                sink(rows[row], logits);
            });
        }
    }
}

impl Backend for CpuBackend {
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        passes(batch, &self.shape).into_iter().try_for_each(|pass| self.pass(pass, sink))
    }

    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize) {
        assert!(!self.shape.has(CacheGroup::Recurrent), "a recurrent state cannot be moved");
        let (weights, shift) = (&self.model.weights, to.position as i64 - from.position as i64);
        for group in [CacheGroup::Full, CacheGroup::Sliding].into_iter().filter(|&group| self.shape.has(group)) {
            let slot = |place: Place<'_>, token| {
                Slot::of(place.blocks.of(group), self.shape.block_size, place.position + token)
            };
            let slots: Vec<_> = (0..tokens).map(|token| [slot(from, token), slot(to, token)]).collect();
            let stored =
                weights.layers.iter().filter_map(Layer::attention).filter(|layer| layer.stores && layer.group == group);
            let rotaries: Vec<_> = stored.map(|layer| &weights.rotaries[layer.rotary]).collect();
            self.cpu.copy_shifted(self.memory.kv(group), &rotaries, shift, &slots);
        }
    }

    fn memory(&self) -> Arc<dyn BlockMemory> {
        Arc::new(self.memory.clone())
    }
}
