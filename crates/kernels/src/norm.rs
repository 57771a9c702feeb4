//! RMS normalisation.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{Kernel, LANES, Simd};
use crate::tile::TILE_ROWS;

impl Cpu {
    /// Makes `out` the given rows of `input`, each divided by its root mean square and multiplied by `gain`.
    pub fn rms_norm(&mut self, input: &Rows, rows: Range<usize>, gain: &[f32], epsilon: f32, out: &mut Operands) {
        assert!(gain.len() == input.columns() && gain.len().is_multiple_of(LANES));
        let (isa, out) = (self.isa, out.rewrite(rows.len(), gain.len()));
        self.pool.run(rows.len().div_ceil(TILE_ROWS), &|tile| {
            for row in tile * TILE_ROWS..rows.len().min((tile + 1) * TILE_ROWS) {
                isa.run(Normalise { input: input.row(rows.start + row), gain, epsilon, out, row });
            }
        });
    }
}

struct Normalise<'a> {
    input: &'a [f32],
    gain: &'a [f32],
    epsilon: f32,
    out: OperandWriter,
    row: usize,
}

impl Kernel for Normalise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (input, gain) = (self.input.as_chunks().0, self.gain.as_chunks().0);
        let scale = s.splat(inverse_rms(s, self.input, self.epsilon));
        for (index, (x, gain)) in input.iter().zip(gain).enumerate() {
            let normalised = s.mul(s.mul(s.load(x), scale), s.load(gain));
            // SAFETY: `rms_norm` checked the shape, and this task alone writes this row.
            unsafe { s.store_operands(self.out.at(self.row, index * LANES), normalised) }
        }
    }
}

#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(s: S, values: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for x in values.as_chunks().0 {
        squares = s.mul_add(s.load(x), s.load(x), squares);
    }
    (s.sum(squares) / values.len() as f32 + epsilon).sqrt().recip()
}
