//! The decoder's forward pass.

use std::io;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use kvloom_cache::{CacheGroup, CacheShape};
use kvloom_kernels::{Cpu, KvCache, Operands, Output, Queries, Readers, Rotations, Rows, Slot};

use super::weights::CpuModel;
use crate::backend::{Backend, BlockMemory, Chunk, ForwardError, LogitsRow, LogitsSink, Model, ModelInfo, Place};

/// The most tokens in one pass. A larger batch runs as several, which keeps activations in the CPU's caches and makes
/// their memory independent of the step budget.
const PASS_ROWS: usize = 576;
/// The most rows of logits that exist at once.
const LOGIT_ROWS: usize = 24;

/// Runs a [`CpuModel`] on its own threads, over its own KV blocks.
pub struct CpuBackend {
    model: Arc<CpuModel>,
    cpu: Cpu,
    kv: KvCache,
    rotations: Rotations,
    residual: Rows,
    normed: Operands,
    qkv: Rows,
    attended: Operands,
    gated: Operands,
    logits: Rows,
}

/// The part of a chunk that falls in one pass.
struct Piece<'a> {
    /// The whole chunk's index in the batch.
    index: usize,
    chunk: Chunk<'a>,
}

impl CpuBackend {
    /// `block_size` must be a multiple of [`crate::PAGE_TOKENS`]. Blocks take memory only once they are written.
    pub fn new(model: Arc<CpuModel>, threads: usize, blocks: usize, block_size: usize) -> io::Result<Self> {
        let config = model.config();
        Ok(Self {
            cpu: Cpu::new(model.isa(), threads)?,
            kv: KvCache::new(model.kv_shape(block_size), blocks)?,
            rotations: Rotations::new(config.rope_frequencies()),
            residual: Rows::new(PASS_ROWS, config.hidden_size)?,
            normed: Operands::new(PASS_ROWS, config.hidden_size)?,
            qkv: Rows::new(PASS_ROWS, (config.heads + 2 * config.kv_heads) * config.head_dim)?,
            attended: Operands::new(PASS_ROWS, config.heads * config.head_dim)?,
            gated: Operands::new(PASS_ROWS, config.intermediate_size.next_multiple_of(kvloom_kernels::STRIP_ROWS))?,
            logits: Rows::new(LOGIT_ROWS, config.vocab_size)?,
            model,
        })
    }

    fn pass(&mut self, pieces: &[Piece<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        let model = Arc::clone(&self.model);
        let (heads, epsilon) = (model.config().heads, model.config().norm_epsilon);
        let slots = self.embed(pieces);
        self.apply_overrides(pieces)?;
        let mut rows = slots.len();
        let mut queries: Vec<_> = pieces
            .iter()
            .map(|piece| Queries { positions: piece.chunk.positions, blocks: piece.chunk.blocks.full })
            .collect();

        for (index, layer) in model.layers.iter().enumerate() {
            self.cpu.rms_norm(&self.residual, 0..rows, &layer.attention_norm, epsilon, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.qkv, Output::Store(&mut self.qkv));
            // The whole pass writes before any of it reads, so a sequence can use blocks that another is filling.
            self.cpu.rotate_and_store(&mut self.qkv, &layer.tuning, &self.rotations, &slots, &mut self.kv, index);
            self.add_received(pieces, index);
            if index + 1 == model.layers.len() {
                rows = self.keep_logit_rows(pieces, &mut queries);
            }
            self.cpu.attention(&self.qkv, heads, &queries, &self.kv, index, &mut self.attended);
            self.cpu.matmul(&self.attended, &layer.attention_out, Output::Add(&mut self.residual));
            self.cpu.rms_norm(&self.residual, 0..rows, &layer.mlp_norm, epsilon, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.gate_up, Output::Gated(&mut self.gated));
            self.cpu.matmul(&self.gated, &layer.down, Output::Add(&mut self.residual));
        }

        let named = pieces.iter().zip(&queries).flat_map(|(piece, queries)| {
            queries.positions.iter().map(|&position| LogitsRow { chunk: piece.index, position })
        });
        self.deliver_logits(&named.collect::<Vec<_>>(), sink);
        Ok(())
    }

    /// Starts a row for each token, and returns where each one's KV goes.
    fn embed(&mut self, pieces: &[Piece<'_>]) -> Vec<Slot> {
        let chunks = || pieces.iter().map(|piece| piece.chunk);
        let tokens: Vec<u32> = chunks().flat_map(|chunk| chunk.tokens).copied().collect();
        self.residual.for_each(&mut self.cpu.pool, tokens.len(), 4, |row, into| self.model.embed(tokens[row], into));
        self.rotations.set_positions(chunks().flat_map(|chunk| chunk.positions).copied());
        let size = self.kv.shape().block_size;
        let slot = |chunk: Chunk<'_>, position| Slot::of(chunk.blocks.full, size, position as usize);
        chunks().flat_map(|chunk| chunk.positions.iter().map(move |&position| slot(chunk, position))).collect()
    }

    fn apply_overrides(&mut self, pieces: &[Piece<'_>]) -> Result<(), ForwardError> {
        let rows =
            pieces.iter().flat_map(|Piece { chunk, .. }| chunk.positions.iter().map(|&at| (chunk.overrides, at)));
        for (row, (overrides, position)) in rows.enumerate() {
            if let Some(input) = overrides.map_or(Ok(None), |overrides| overrides.at(position))? {
                input.convert_to_f32_slice(self.residual.row_mut(row));
            }
        }
        Ok(())
    }

    fn add_received(&mut self, pieces: &[Piece<'_>], layer: usize) {
        let mut end = 0;
        for Piece { chunk, .. } in pieces {
            end += chunk.tokens.len();
            if let Some(received) = chunk.received {
                let after = chunk.positions.iter().filter(|&&position| position as usize >= received.context()).count();
                let readers =
                    Readers { rows: end - after..end, heads: self.model.config().heads, blocks: chunk.blocks.full };
                self.cpu.add_received(&self.qkv, &readers, &self.kv, layer, received);
            }
        }
    }

    /// Once the last layer's KV is stored, only rows that need logits have work left. Moves them to the front.
    fn keep_logit_rows(&mut self, pieces: &[Piece<'_>], queries: &mut [Queries<'_>]) -> usize {
        let (mut kept, mut end) = (0, 0);
        for (Piece { chunk, .. }, queries) in pieces.iter().zip(queries) {
            end += chunk.tokens.len();
            for row in end - chunk.logit_rows..end {
                self.residual.copy_row(row, kept);
                self.qkv.copy_row(row, kept);
                kept += 1;
            }
            queries.positions = &queries.positions[chunk.tokens.len() - chunk.logit_rows..];
        }
        kept
    }

    fn deliver_logits(&mut self, rows: &[LogitsRow], sink: &LogitsSink<'_>) {
        let (model, epsilon) = (&*self.model, self.model.config().norm_epsilon);
        for (first, rows) in (0..).step_by(LOGIT_ROWS).zip(rows.chunks(LOGIT_ROWS)) {
            self.cpu.rms_norm(&self.residual, first..first + rows.len(), &model.final_norm, epsilon, &mut self.normed);
            self.cpu.matmul(&self.normed, &model.head, Output::Store(&mut self.logits));
            self.logits.for_each(&mut self.cpu.pool, rows.len(), 1, |row, logits| sink(rows[row], logits));
        }
    }
}

impl Model for CpuModel {
    fn info(&self) -> ModelInfo {
        let config = self.config();
        ModelInfo {
            vocab_size: config.vocab_size,
            start_token: config.start_token,
            max_positions: config.max_positions,
            digest: self.digest(),
            dtype: self.precision().name(),
            isa: self.isa(),
        }
    }

    fn cache_shape(&self, block_size: usize) -> CacheShape {
        CacheShape::full(block_size, self.block_bytes(block_size))
    }

    fn backend(self: Arc<Self>, threads: usize, block_size: usize, cache_bytes: usize) -> io::Result<Box<dyn Backend>> {
        let blocks = self.cache_shape(block_size).blocks_in(CacheGroup::Full, cache_bytes);
        Ok(Box::new(CpuBackend::new(self, threads, blocks, block_size)?))
    }
}

impl Backend for CpuBackend {
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        for pieces in passes(batch) {
            self.pass(&pieces, sink)?;
        }
        Ok(())
    }

    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize) {
        let size = self.kv.shape().block_size;
        let slots =
            (0..tokens).map(|token| [from, to].map(|place| Slot::of(place.blocks.full, size, place.position + token)));
        let shift = to.position as i64 - from.position as i64;
        self.cpu.copy_shifted(&mut self.kv, &self.rotations, shift, &slots.collect::<Vec<_>>());
    }

    fn memory(&self) -> Arc<dyn BlockMemory> {
        Arc::new(self.kv.clone())
    }
}

/// Cuts a batch, in order, into the fewest passes of about equal size.
fn passes<'a>(batch: &[Chunk<'a>]) -> Vec<Vec<Piece<'a>>> {
    let total: usize = batch.iter().map(|chunk| chunk.tokens.len()).sum();
    let mut passes: Vec<Vec<Piece<'_>>> = (0..total.div_ceil(PASS_ROWS)).map(|_| Vec::new()).collect();
    let (size, mut row) = (total.div_ceil(passes.len().max(1)), 0);
    for (index, &(mut rest)) in batch.iter().enumerate() {
        assert!(rest.tokens.len() == rest.positions.len() && rest.logit_rows <= rest.tokens.len());
        while !rest.tokens.is_empty() {
            let count = rest.tokens.len().min(size - row % size);
            let logit_rows = rest.logit_rows.saturating_sub(rest.tokens.len() - count);
            let chunk =
                Chunk { tokens: &rest.tokens[..count], positions: &rest.positions[..count], logit_rows, ..rest };
            passes[row / size].push(Piece { index, chunk });
            rest = Chunk {
                tokens: &rest.tokens[count..],
                positions: &rest.positions[count..],
                logit_rows: rest.logit_rows - logit_rows,
                ..rest
            };
            row += count;
        }
    }
    passes
}
