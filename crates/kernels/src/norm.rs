//! RMS normalisation.

use std::ops::Range;

use crate::Cpu;
use crate::rows::{OperandWriter, Operands, RowKernel, Rows};
use crate::simd::{Kernel, LANES, Simd, padded};
use crate::tile::TILE_ROWS;

/// Divides a row by its root mean square, and multiplies it by `gain`.
#[derive(Clone)]
pub struct RmsNorm {
    pub gain: Vec<f32>,
    pub epsilon: f32,
}

impl RmsNorm {
    /// Normalises in place as many of `values` as there are gains. Any others must be zeros.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(&self, s: S, values: &mut [f32]) {
        let scale = inverse_rms(s, values, self.gain.len(), self.epsilon);
        for (x, gain) in values.iter_mut().zip(&self.gain) {
            *x *= scale * gain;
        }
    }
}

impl Cpu {
    /// Makes `out` the given rows of `input`, normalised.
    pub fn rms_norm(&mut self, input: &Rows, rows: Range<usize>, norm: &RmsNorm, out: &mut Operands) {
        assert_eq!(norm.gain.len(), input.columns());
        let (isa, out) = (self.isa, out.rewrite(rows.len(), input.columns()));
        self.pool.run(rows.len().div_ceil(TILE_ROWS), &|tile| {
            for row in tile * TILE_ROWS..rows.len().min((tile + 1) * TILE_ROWS) {
                isa.run(Normalise { input: input.row(rows.start + row), norm, out, row });
            }
        });
    }

    /// Normalises the first `count` rows.
    pub fn norm_in_place(&mut self, rows: &mut Rows, count: usize, norm: &RmsNorm) {
        assert_eq!(norm.gain.len(), rows.columns());
        self.map_rows(rows, count, &InPlace(norm));
    }

    /// Adds the first `count` rows of `input`, normalised, to those of `into`.
    pub fn add_normed(&mut self, input: &Rows, count: usize, norm: &RmsNorm, into: &mut Rows) {
        assert!(norm.gain.len() == input.columns() && input.columns() == into.columns());
        self.map_rows(into, count, &AddNormed { input, norm });
    }
}

struct Normalise<'a> {
    input: &'a [f32],
    norm: &'a RmsNorm,
    out: OperandWriter,
    row: usize,
}

impl Kernel for Normalise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let ((input, last), (gain, last_gain)) = (self.input.as_chunks(), self.norm.gain.as_chunks());
        let scale = s.splat(inverse_rms(s, self.input, self.input.len(), self.norm.epsilon));
        // SAFETY: `rms_norm` checked the shape, and this task alone writes this row.
        unsafe {
            for (index, (x, gain)) in input.iter().zip(gain).enumerate() {
                s.store_operands(self.out.at(self.row, index * LANES), s.mul(s.mul(s.load(x), scale), s.load(gain)));
            }
            if !last.is_empty() {
                let normalised = s.mul(s.mul(s.load(&padded(last)), scale), s.load(&padded(last_gain)));
                s.store_operands(self.out.at(self.row, input.len() * LANES), normalised);
            }
        }
    }
}

struct InPlace<'a>(&'a RmsNorm);

impl RowKernel for InPlace<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, values: &mut [f32]) {
        self.0.apply(s, values);
    }
}

struct AddNormed<'a> {
    input: &'a Rows,
    norm: &'a RmsNorm,
}

impl RowKernel for AddNormed<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, row: usize, values: &mut [f32]) {
        let input = self.input.row(row);
        let scale = inverse_rms(s, input, input.len(), self.norm.epsilon);
        for (sum, (x, gain)) in values.iter_mut().zip(input.iter().zip(&self.norm.gain)) {
            *sum += x * scale * gain;
        }
    }
}

/// `count` is the number of `values` that are not padding.
#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(s: S, values: &[f32], count: usize, epsilon: f32) -> f32 {
    let ((whole, rest), mut squares) = (values.as_chunks(), s.splat(0.0));
    for x in whole {
        squares = s.mul_add(s.load(x), s.load(x), squares);
    }
    if !rest.is_empty() {
        let x = s.load(&padded(rest));
        squares = s.mul_add(x, x, squares);
    }
    (s.sum(squares) / count as f32 + epsilon).sqrt().recip()
}
