//! The mixers. Each takes its input from `projected` and leaves its output in `inner`.

use kvloom_kernels::Readers;

use super::forward::CpuBackend;
use super::passes::{Pass, Piece};
use super::weights::{Attention, Recurrent};

impl CpuBackend {
    /// Rotates the heads, stores the keys and values, and reports the attention that chunks have asked about.
    pub(super) fn store_kv(&mut self, index: usize, layer: &Attention, pass: &Pass<'_>) {
        let Attention { ref heads, rotary, group, kv_layer, stores } = *layer;
        let (kv, slots) = (self.memory.kv(group), stores.then(|| &pass.slots[group][..]));
        self.cpu.rotate_and_store(&mut self.projected, heads, &self.rotations[rotary], slots, kv, kv_layer);
        for Piece { chunk, positions, rows, .. } in &pass.pieces {
            if let Some(received) = chunk.received {
                let before = positions.partition_point(|&position| (position as usize) < received.context());
                let (rows, positions) = (rows.start + before..rows.end, &positions[before..]);
                let readers = Readers { rows, positions, heads, blocks: chunk.blocks.of(group) };
                self.cpu.add_received(&self.projected, &readers, kv, kv_layer, &received.layer(index));
            }
        }
    }

    pub(super) fn attend(&mut self, layer: &Attention, pass: &Pass<'_>) {
        let (queries, kv) = (pass.queries(layer.group), self.memory.kv(layer.group));
        self.cpu.attention(&self.projected, &layer.heads, &queries, kv, layer.kv_layer, &mut self.inner);
    }

    pub(super) fn recur(&mut self, Recurrent { convolution, scan, offset }: &Recurrent, pass: &Pass<'_>) {
        let states = &self.memory.states;
        self.cpu.convolve(&mut self.projected, convolution, &pass.runs, (states, *offset));
        match scan {
            Some(scan) => {
                let state = (states, offset + convolution.state_len());
                self.cpu.scan(&mut self.projected, scan, &pass.runs, state, &mut self.inner);
            }
            None => self.cpu.to_operands(&mut self.projected, pass.rows(), convolution.channels(), &mut self.inner),
        }
    }
}
