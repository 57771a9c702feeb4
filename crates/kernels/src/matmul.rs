//! Products of activations with packed weights, fused with what follows them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::Cpu;
use crate::buffer::Shared;
use crate::matrix::Matrix;
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{EXP2_COARSE, Kernel, LANES, Simd, prefetch, prefetch_near};
use crate::tile::{GROUP, PANEL, Panel, TILE_ROWS, product};

/// Operands in a band: the rows that stay in the L2 cache while all the weights pass by.
const BAND_OPERANDS: usize = 192 << 10;
/// How far ahead of itself a product that reads each weight once asks for them, in bytes.
const STREAM_AHEAD: usize = 4096;
/// Bytes of weights in one step of a product.
const STEP_BYTES: usize = PANEL * size_of::<u32>();

/// Where a product goes.
pub enum Output<'a> {
    Store(&'a mut Rows),
    Add(&'a mut Rows),
    /// `silu(gate) × up`, from a matrix whose strips are gate and up in turn.
    Gated(&'a mut Operands),
}

#[derive(Clone, Copy)]
enum Sink {
    Floats { rows: Shared, stride: usize, add: bool },
    Gated(OperandWriter),
}

impl Output<'_> {
    fn into_sink(self, rows: usize, outputs: usize) -> Sink {
        let add = matches!(self, Self::Add(_));
        match self {
            Self::Store(out) | Self::Add(out) => {
                assert!(rows <= out.capacity() && outputs == out.columns(), "the output has another shape");
                Sink::Floats { stride: out.stride(), rows: out.buffer.share(), add }
            }
            Self::Gated(out) => {
                assert!(outputs.is_multiple_of(PANEL), "gate and up come in whole strips");
                Sink::Gated(out.rewrite(rows, outputs / 2))
            }
        }
    }
}

impl Cpu {
    /// Multiplies each row of `input` by the transpose of `weights`.
    pub fn matmul(&mut self, input: &Operands, weights: &Matrix, output: Output<'_>) {
        // Gated operands come in whole strips; the weights' padding is zero.
        assert_eq!(input.columns.div_ceil(LANES), weights.columns.div_ceil(LANES), "the operands have another shape");
        let sink = output.into_sink(input.rows, weights.rows);
        let (tiles, panels) = (input.rows.div_ceil(TILE_ROWS), weights.rows.div_ceil(PANEL));
        let bands = (input.rows * input.columns).div_ceil(BAND_OPERANDS).min(tiles);
        let isa = self.isa;
        self.pool.run(bands * panels, &|task| {
            let (band, panel) = (task / panels, task % panels);
            let tiles = band * tiles / bands..(band + 1) * tiles / bands;
            isa.run(BandByPanel { input, tiles, weights: weights.panel(panel), panel, sink });
        });
    }
}

struct BandByPanel<'a> {
    input: &'a Operands,
    tiles: Range<usize>,
    weights: &'a [u32],
    panel: usize,
    sink: Sink,
}

#[repr(align(64))]
struct Sums([[[f32; LANES]; 2]; TILE_ROWS]);

impl Kernel for BandByPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let width = self.input.columns.next_multiple_of(PANEL);
        let rows = self.input.rows.min(self.tiles.end * TILE_ROWS) - self.tiles.start * TILE_ROWS;
        let mut weights = Weights::new(self.weights, rows.div_ceil(S::ROWS));
        let mut sums = Sums([[[0.0; LANES]; 2]; TILE_ROWS]);
        for tile in self.tiles {
            let first = tile * TILE_ROWS;
            let rows = TILE_ROWS.min(self.input.rows - first);
            self.sink.prepare(first..first + rows, self.panel);
            // SAFETY: `matmul` checked the shapes, and this task alone owns these rows of this panel's outputs.
            unsafe {
                let left = self.input.buffer.as_slice::<u8>().as_ptr().cast::<S::Operand>().add(first * width);
                product(s, left, rows, &mut weights, sums.0.as_mut_ptr().cast(), PANEL);
                for (row, sums) in (first..).zip(&sums.0[..rows]) {
                    self.sink.put(s, row, self.panel, [s.load(&sums[0]), s.load(&sums[1])]);
                }
            }
        }
    }
}

impl Sink {
    /// Fetches the lines that [`Self::put`] will write, while the product runs.
    #[inline(always)]
    fn prepare(self, tile: Range<usize>, panel: usize) {
        if let Self::Floats { rows, stride, .. } = self {
            for row in tile {
                prefetch(rows.at::<f32>(row * stride + panel * PANEL).cast());
                prefetch(rows.at::<f32>(row * stride + panel * PANEL + LANES).cast());
            }
        }
    }

    #[inline(always)]
    unsafe fn put<S: Simd>(self, s: S, row: usize, panel: usize, sums: [S::Vector; 2]) {
        match self {
            Self::Floats { rows, stride, add } => {
                // SAFETY: the caller owns this part of the output.
                let out = unsafe { &mut *rows.at::<f32>(row * stride + panel * PANEL).cast::<[[f32; LANES]; 2]>() };
                for (out, sum) in out.iter_mut().zip(sums) {
                    s.store(out, if add { s.add(s.load(out), sum) } else { sum });
                }
            }
            Self::Gated(out) => {
                let [gate, up] = sums;
                let decay = s.exp2(s.min(s.mul(gate, s.splat(-LOG2_E)), s.splat(64.0)), EXP2_COARSE);
                let gated = s.div(s.mul(gate, up), s.add(decay, s.splat(1.0)));
                // SAFETY: as above.
                unsafe { s.store_operands(out.at(row, panel * LANES), gated) }
            }
        }
    }
}

/// A panel of weights, which fetches those that come after it while it is being multiplied.
struct Weights<'a> {
    pairs: &'a [u32],
    ahead: *const u8,
    /// Bytes that `ahead` moves in each step, so that it covers one panel in all the passes together.
    pace: usize,
}

impl<'a> Weights<'a> {
    #[inline(always)]
    fn new(pairs: &'a [u32], passes: usize) -> Self {
        let lead = if passes == 1 { STREAM_AHEAD } else { size_of_val(pairs) };
        Self { pairs, ahead: pairs.as_ptr().cast::<u8>().wrapping_add(lead), pace: STEP_BYTES.div_ceil(passes) }
    }
}

impl Panel for Weights<'_> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const R: usize>(
        &mut self,
        s: S,
        left: *const S::Operand,
        sums: &mut [[S::Vector; 2]; R],
    ) {
        let (groups, _) = self.pairs.as_chunks::<{ PANEL / 2 * PANEL }>();
        for (group, pairs) in groups.iter().enumerate() {
            for step in 0..PANEL / 2 {
                prefetch(self.ahead);
                prefetch(self.ahead.wrapping_add(64));
                self.ahead = self.ahead.wrapping_add(self.pace);
                if R == TILE_ROWS {
                    // A group's first step reads from all its rows at once, which no hardware prefetcher foresees.
                    let next = left.wrapping_add((group + 1) * GROUP + step * GROUP / (PANEL / 2)).cast::<u8>();
                    prefetch_near(next);
                    if size_of::<S::Operand>() > 2 {
                        prefetch_near(next.wrapping_add(64));
                    }
                }
                // SAFETY: the tile has as many groups as this panel.
                unsafe {
                    let right = pairs.as_ptr().add(step * PANEL);
                    s.dot(sums, left.add(group * GROUP + 2 * step), PANEL, [right, right.add(LANES)]);
                }
            }
        }
    }
}
