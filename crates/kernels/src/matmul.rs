//! Products of activations with packed weights, fused with what follows them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use crate::Cpu;
use crate::buffer::Shared;
use crate::int8::BytePanel;
use crate::matrix::{Matrix, Precision};
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{EXP2_COARSE, Kernel, LANES, Simd, prefetch, prefetch_near};
use crate::tile::{GROUP, PANEL, Panel, TILE_ROWS, product};

/// Operands in a band: the rows that stay in the L2 cache while all the weights pass by.
const BAND_OPERANDS: usize = 192 << 10;
/// How far ahead of itself a product that reads each weight once asks for them, in bytes.
const STREAM_AHEAD: usize = 4096;

/// Where a product goes.
pub enum Output<'a> {
    Store(&'a mut Rows),
    Add(&'a mut Rows),
    /// `silu(gate) × up`, from a matrix whose strips are gate and up in turn.
    Gated(&'a mut Operands),
    /// GELU, in its tanh form, of the product plus a bias.
    Gelu(&'a mut Operands, &'a [f32]),
}

#[derive(Clone, Copy)]
enum Sink<'a> {
    Floats { rows: Shared, stride: usize, add: bool },
    Gated(OperandWriter),
    Gelu(OperandWriter, &'a [[[f32; LANES]; 2]]),
}

impl<'a> Output<'a> {
    fn into_sink(self, rows: usize, outputs: usize) -> Sink<'a> {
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
            Self::Gelu(out, bias) => {
                assert!(outputs.is_multiple_of(PANEL) && bias.len() == outputs, "the bias comes in whole panels");
                Sink::Gelu(out.rewrite(rows, outputs), bias.as_chunks().0.as_chunks().0)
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
        let (isa, rows, bytes) = (self.isa, input.rows, &mut self.bytes);
        let band_operands = match weights.precision {
            Precision::Bf16 => BAND_OPERANDS,
            Precision::Int8 => {
                bytes.fill(isa, &mut self.pool, input);
                2 * BAND_OPERANDS
            }
        };
        let bands = (rows * input.columns).div_ceil(band_operands).min(tiles);
        self.pool.run(bands * panels, &|task| {
            let (band, panel) = (task / panels, task % panels);
            let tiles = band * tiles / bands..(band + 1) * tiles / bands;
            match weights.precision {
                Precision::Bf16 => {
                    let product = FloatPanel { left: input, right: weights.panel(panel) };
                    isa.run(BandByPanel { product, rows, tiles, panel, sink });
                }
                Precision::Int8 => {
                    let product = BytePanel { left: bytes, right: weights.panel(panel) };
                    isa.run_on_bytes(BandByPanel { product, rows, tiles, panel, sink });
                }
            }
        });
    }
}

/// A whole left side and one panel of weights, in some precision.
pub(crate) trait TileProduct {
    /// Bytes of weights between two calls of [`Lookahead::step`].
    const STEP_BYTES: usize;

    fn weights(&self) -> &[u8];

    /// # Safety
    /// The left side must have `rows` rows in that tile, and be as wide as the weights.
    unsafe fn multiply<S: Simd>(&self, s: S, tile: usize, rows: usize, ahead: &mut Lookahead, out: &mut Sums);
}

struct BandByPanel<'a, P> {
    product: P,
    /// Of the whole left side.
    rows: usize,
    tiles: Range<usize>,
    panel: usize,
    sink: Sink<'a>,
}

#[repr(align(64))]
pub(crate) struct Sums(pub(crate) [[[f32; LANES]; 2]; TILE_ROWS]);

impl<P: TileProduct> Kernel for BandByPanel<'_, P> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let rows = self.rows.min(self.tiles.end * TILE_ROWS) - self.tiles.start * TILE_ROWS;
        let mut ahead = Lookahead::new(self.product.weights(), P::STEP_BYTES, rows.div_ceil(S::ROWS));
        let mut sums = Sums([[[0.0; LANES]; 2]; TILE_ROWS]);
        for tile in self.tiles {
            let first = tile * TILE_ROWS;
            let rows = TILE_ROWS.min(self.rows - first);
            self.sink.prepare(first..first + rows, self.panel);
            // SAFETY: `matmul` checked the shapes, and this task alone owns these rows of this panel's outputs.
            unsafe {
                self.product.multiply(s, tile, rows, &mut ahead, &mut sums);
                for (row, sums) in (first..).zip(&sums.0[..rows]) {
                    self.sink.put(s, row, self.panel, [s.load(&sums[0]), s.load(&sums[1])]);
                }
            }
        }
    }
}

impl Sink<'_> {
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
            Self::Gelu(out, bias) => {
                let low = gelu(s, s.add(sums[0], s.load(&bias[panel][0])));
                let high = gelu(s, s.add(sums[1], s.load(&bias[panel][1])));
                // SAFETY: as above.
                unsafe { s.store_operands_twice(out.at(row, panel * PANEL), low, high) }
            }
        }
    }
}

/// `x × sigmoid(2√(2/π) × (x + 0.044715 x³))`, which is the tanh form rearranged.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    const LINEAR: f32 = -1.595_769_2 * LOG2_E;
    let exponent = s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044_715 * LINEAR), s.splat(LINEAR)));
    s.div(x, s.add(s.exp2(s.min(exponent, s.splat(64.0)), EXP2_COARSE), s.splat(1.0)))
}

/// Fetches the weights that come after a panel while it is being multiplied.
pub(crate) struct Lookahead {
    at: *const u8,
    /// Bytes that it moves in each step, so that it covers one panel in all the passes together.
    pace: usize,
}

impl Lookahead {
    #[inline(always)]
    fn new(panel: &[u8], step_bytes: usize, passes: usize) -> Self {
        let lead = if passes == 1 { STREAM_AHEAD } else { panel.len() };
        Self { at: panel.as_ptr().wrapping_add(lead), pace: step_bytes.div_ceil(passes) }
    }

    #[inline(always)]
    pub(crate) fn step(&mut self) {
        prefetch(self.at);
        prefetch(self.at.wrapping_add(64));
        self.at = self.at.wrapping_add(self.pace);
    }
}

struct FloatPanel<'a> {
    left: &'a Operands,
    right: &'a [u32],
}

impl TileProduct for FloatPanel<'_> {
    const STEP_BYTES: usize = PANEL * size_of::<u32>();

    #[inline(always)]
    fn weights(&self) -> &[u8] {
        bytemuck::cast_slice(self.right)
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd>(&self, s: S, tile: usize, rows: usize, ahead: &mut Lookahead, out: &mut Sums) {
        let start = tile * TILE_ROWS * self.left.columns.next_multiple_of(PANEL);
        // SAFETY: the caller's promise.
        unsafe {
            let left = self.left.buffer.as_slice::<u8>().as_ptr().cast::<S::Operand>().add(start);
            product(s, left, rows, &mut Weights { pairs: self.right, ahead }, out.0.as_mut_ptr().cast(), PANEL);
        }
    }
}

struct Weights<'a> {
    pairs: &'a [u32],
    ahead: &'a mut Lookahead,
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
                self.ahead.step();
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
