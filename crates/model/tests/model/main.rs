mod families;
mod goldens;
mod loading;
mod spans;
mod tiny;

use std::sync::{Arc, Mutex};

use kvloom_model::{Backend, Blocks, Chunk, CpuBackend, CpuModel};

const BLOCK: usize = 16;

/// One sequence on a back end of its own.
struct Runner {
    backend: CpuBackend,
    blocks: Vec<u32>,
}

impl Runner {
    fn new(model: &Arc<CpuModel>, threads: usize, tokens: usize) -> Self {
        let blocks: Vec<u32> = (0..tokens.div_ceil(BLOCK) as u32).rev().collect();
        Self { backend: CpuBackend::new(Arc::clone(model), threads, blocks.len(), BLOCK).unwrap(), blocks }
    }

    /// The logits of the last `logit_rows` tokens.
    fn forward(&mut self, tokens: &[u32], positions: &[u32], logit_rows: usize) -> Vec<Vec<f32>> {
        let (rows, chunk) = (
            Mutex::new(Vec::new()),
            Chunk {
                tokens,
                positions,
                blocks: Blocks { full: &self.blocks, sliding: &[] },
                recurrence: Default::default(),
                logit_rows,
                received: None,
                overrides: None,
            },
        );
        self.backend
            .forward(&[chunk], &|row, logits| rows.lock().unwrap().push((row.position, logits.to_vec())))
            .unwrap();
        let mut rows = rows.into_inner().unwrap();
        rows.sort_by_key(|&(position, _)| position);
        let (delivered, logits): (Vec<_>, _) = rows.into_iter().unzip();
        assert_eq!(delivered, positions[positions.len() - logit_rows..]);
        logits
    }

    fn prefill(&mut self, tokens: &[u32], logit_rows: usize) -> Vec<Vec<f32>> {
        self.forward(tokens, &(0..tokens.len() as u32).collect::<Vec<_>>(), logit_rows)
    }
}
