//! The image encoder's forward pass.

use std::io;
use std::sync::Arc;

use kvloom_kernels::{Cpu, Growth, Heads, KvCache, KvElement, KvShape, Operands, Output, Queries, Rows, Slot, bf16};

use super::VisionModel;

/// Runs a [`VisionModel`] on its own threads, one tile at a time.
pub struct VisionBackend {
    model: Arc<VisionModel>,
    cpu: Cpu,
    /// One block, which each layer overwrites.
    kv: KvCache,
    /// Every patch stands at the last position, so causal attention lets it see all the others.
    positions: Vec<u32>,
    patches: Operands,
    residual: Rows,
    normed: Operands,
    qkv: Rows,
    inner: Operands,
    merged: Operands,
    output: Rows,
}

impl VisionBackend {
    pub fn new(model: Arc<VisionModel>, threads: usize) -> io::Result<Self> {
        let config = model.config();
        let (rows, hidden, tokens) = (config.patches(), config.hidden_size, config.tokens_per_tile());
        let shape = KvShape {
            element: KvElement::Bf16,
            layers: 1,
            heads: config.heads,
            head_dim: hidden / config.heads,
            block_size: rows,
        };
        Ok(Self {
            cpu: Cpu::new(model.isa, threads)?,
            kv: KvCache::new(shape, 1, Growth::Grows)?,
            positions: vec![rows as u32 - 1; rows],
            patches: Operands::new(rows, config.patch_values())?,
            residual: Rows::new(rows, hidden)?,
            normed: Operands::new(rows, hidden)?,
            qkv: Rows::new(rows, 3 * hidden)?,
            inner: Operands::new(rows, config.intermediate_size)?,
            merged: Operands::new(tokens, rows / tokens * hidden)?,
            output: Rows::new(tokens, config.output_size)?,
            model,
        })
    }

    /// The embeddings of a tile, token by token. `pixels` is its normalised red, green and blue, line by line. They
    /// depend on the tile alone, never on the thread count.
    ///
    /// Gives `None` at the first layer before which `wanted` is false.
    pub fn encode(&mut self, pixels: &[f32], wanted: impl Fn() -> bool) -> Option<Vec<bf16>> {
        let model = Arc::clone(&self.model);
        self.embed(pixels);
        let queries = [Queries { positions: &self.positions, blocks: &[0] }];
        let slots = Vec::from_iter((0..self.positions.len()).map(|offset| Slot { block: 0, offset }));
        let heads = Heads::new(model.config().heads, self.kv.shape().head_dim);
        // The bias of each product that is added to the residual waits for the normalisation that follows it.
        let mut bias = &model.patch.bias;
        for layer in &model.layers {
            if !wanted() {
                return None;
            }
            self.cpu.add_and_layer_norm(&mut self.residual, bias, &layer.attention_norm, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.qkv.weights, Output::Store(&mut self.qkv));
            self.cpu.add_and_store(&mut self.qkv, &layer.qkv.bias, &slots, &mut self.kv);
            self.cpu.attention(&self.qkv, &heads, &queries, &self.kv, 0, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.attention_out.weights, Output::Add(&mut self.residual));
            bias = &layer.attention_out.bias;
            self.cpu.add_and_layer_norm(&mut self.residual, bias, &layer.mlp_norm, &mut self.normed);
            self.cpu.matmul(&self.normed, &layer.up.weights, Output::Gelu(&mut self.inner, &layer.up.bias));
            self.cpu.matmul(&self.inner, &layer.down.weights, Output::Add(&mut self.residual));
            bias = &layer.down.bias;
        }
        self.cpu.add_and_layer_norm(&mut self.residual, bias, &model.final_norm, &mut self.merged);
        self.cpu.matmul(&self.merged, &model.projection, Output::Store(&mut self.output));
        Some((0..self.output.capacity()).flat_map(|row| self.output.row(row)).copied().map(bf16::from_f32).collect())
    }

    fn embed(&mut self, pixels: &[f32]) {
        let (model, config) = (&*self.model, self.model.config());
        let (side, patch, hidden) = (config.tile_size, config.patch_size, config.hidden_size);
        assert_eq!(pixels.len(), 3 * side * side, "the tile has another size");
        self.cpu.fill(config.patches(), &mut self.patches, |row, into| {
            let (line, column) = config.patch_at(row);
            // The weights take a patch colour by colour.
            for (index, into) in into.chunks_mut(patch).enumerate() {
                let start = 3 * ((line * patch + index % patch) * side + column * patch) + index / patch;
                into.iter_mut().zip(pixels[start..].iter().step_by(3)).for_each(|(into, value)| *into = *value);
            }
        });
        self.residual.for_each(&mut self.cpu.pool, config.patches(), 64, |row, into| {
            let (line, column) = config.patch_at(row);
            into.copy_from_slice(&model.positions[(line * side / patch + column) * hidden..][..hidden]);
        });
        self.cpu.matmul(&self.patches, &model.patch.weights, Output::Add(&mut self.residual));
    }
}
