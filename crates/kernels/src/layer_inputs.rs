//! Per-layer embeddings: a small input that each layer gets from the token itself.

use std::f32::consts::FRAC_1_SQRT_2;

use crate::activation::Activation;
use crate::matrix::Matrix;
use crate::norm::RmsNorm;
use crate::rows::{Operands, RowKernel, Rows};
use crate::simd::{LANES, Simd, padded};
use crate::{Cpu, Isa};

impl Cpu {
    /// Each row of `inputs` has a slice for each layer, as wide as `norm`. Makes every slice
    /// `(norm(slice) + √width × embedding) ÷ √2`, with the embeddings from the token's row of `table`.
    pub fn mix_layer_inputs(&mut self, inputs: &mut Rows, tokens: &[u32], table: &Matrix, norm: &RmsNorm) {
        self.map_rows(inputs, tokens.len(), &Mix { isa: self.isa, tokens, table, norm });
    }

    /// Makes `out` the slice of `inputs` for `layer`, gated by `gates`, in the first `count` rows.
    pub fn gate_layer_inputs(
        &mut self,
        gates: &mut Rows,
        count: usize,
        (inputs, layer): (&Rows, usize),
        activation: Activation,
        out: &mut Operands,
    ) {
        let width = gates.columns();
        self.map_into(gates, count, &Gate { inputs, first: layer * width, activation }, width, out);
    }
}

struct Mix<'a> {
    isa: Isa,
    tokens: &'a [u32],
    table: &'a Matrix,
    norm: &'a RmsNorm,
}

impl RowKernel for Mix<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, row: usize, values: &mut [f32]) {
        let (width, mut embeddings) = (self.norm.gain.len(), vec![0.0; values.len()]);
        self.table.read_row(self.isa, self.tokens[row] as usize, &mut embeddings);
        for (slice, embedding) in values.chunks_mut(width).zip(embeddings.chunks(width)) {
            self.norm.apply(s, slice);
            for (x, embedding) in slice.iter_mut().zip(embedding) {
                *x = (*x + embedding * (width as f32).sqrt()) * FRAC_1_SQRT_2;
            }
        }
    }
}

struct Gate<'a> {
    inputs: &'a Rows,
    first: usize,
    activation: Activation,
}

impl RowKernel for Gate<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, row: usize, gates: &mut [f32]) {
        let inputs = &self.inputs.row(row)[self.first..][..gates.len()];
        for (gates, inputs) in gates.chunks_mut(LANES).zip(inputs.chunks(LANES)) {
            let mut gated = [0.0; LANES];
            s.store(&mut gated, self.activation.gate(s, s.load(&padded(gates)), s.load(&padded(inputs))));
            gates.copy_from_slice(&gated[..inputs.len()]);
        }
    }
}
