mod converted;
mod exactness;
mod families;
mod gguf;
mod goldens;
mod loading;
mod pooling;
mod spans;
mod tiny;

use std::sync::{Arc, Mutex};

use kvloom_model::{Backend, Blocks, CacheShape, Chunk, CpuModel, Model, Recurrence, Snapshot};

const BLOCK: usize = 16;

/// A back end with room for `blocks` blocks in every group.
fn backend(model: &Arc<CpuModel>, threads: usize, blocks: usize) -> Box<dyn Backend> {
    let largest = model.cache_shape(BLOCK).block_bytes.0.into_iter().max().unwrap();
    Arc::clone(model).backend(threads, BLOCK, blocks * largest).unwrap()
}

/// A sliding table for a chunk that starts at `position`. Using an entry that may be stale panics.
fn stale_behind(shape: &CacheShape, blocks: &[u32], position: usize) -> Vec<u32> {
    let mut blocks = blocks.to_vec();
    if shape.window > 0 {
        blocks[..shape.window_start(position)].fill(u32::MAX);
    }
    blocks
}

/// For each chunk, the logits that it asked for.
fn forward(backend: &mut dyn Backend, batch: &[Chunk<'_>]) -> Vec<Vec<Vec<f32>>> {
    let rows = Mutex::new(Vec::new());
    backend.forward(batch, &|row, logits| rows.lock().unwrap().push((row, logits.to_vec()))).unwrap();
    let mut rows = rows.into_inner().unwrap();
    rows.sort_by_key(|(row, _)| row.position);
    let own = |(index, chunk): (usize, &Chunk<'_>)| {
        let own = rows.iter().filter(|(row, _)| row.chunk == index);
        let (delivered, logits): (Vec<_>, _) = own.map(|(row, logits)| (row.position, logits.clone())).unzip();
        assert_eq!(delivered, chunk.positions[chunk.positions.len() - chunk.logit_rows..]);
        logits
    };
    batch.iter().enumerate().map(own).collect()
}

/// One sequence on a back end of its own.
struct Runner {
    backend: Box<dyn Backend>,
    shape: CacheShape,
    blocks: Vec<u32>,
}

impl Runner {
    fn new(model: &Arc<CpuModel>, threads: usize, tokens: usize) -> Self {
        let blocks: Vec<u32> = (0..tokens.div_ceil(BLOCK) as u32).rev().collect();
        Self { backend: backend(model, threads, blocks.len()), shape: model.cache_shape(BLOCK), blocks }
    }

    /// The logits of the last `logit_rows` tokens.
    fn forward(&mut self, tokens: &[u32], positions: &[u32], logit_rows: usize) -> Vec<Vec<f32>> {
        let end = Snapshot { tokens: positions[positions.len() - 1] as usize + 1, block: 0 };
        let sliding = stale_behind(&self.shape, &self.blocks, positions[0] as usize);
        let chunk = Chunk {
            tokens,
            positions,
            blocks: Blocks { full: &self.blocks, sliding: &sliding },
            recurrence: Recurrence { from: (positions[0] > 0).then_some(0), snapshots: &[end] },
            logit_rows,
            received: None,
            depths: &[],
            overrides: None,
        };
        forward(&mut *self.backend, &[chunk]).remove(0)
    }

    fn prefill(&mut self, tokens: &[u32], logit_rows: usize) -> Vec<Vec<f32>> {
        self.forward(tokens, &(0..tokens.len() as u32).collect::<Vec<_>>(), logit_rows)
    }
}
