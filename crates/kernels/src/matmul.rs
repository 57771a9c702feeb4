//! Products of activations with packed weights, fused with what follows them.

use std::ops::Range;

use crate::Cpu;
use crate::activation::{Activation, gelu};
use crate::buffer::Shared;
use crate::int8::BytePanel;
use crate::matrix::{Matrix, Precision};
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{Kernel, LANES, Simd, prefetch, prefetch_near};
use crate::tile::{Accumulators, GROUP, PANEL, Panel, TILE_ROWS, passes, product};

/// Operands in a band: the rows that stay in the L2 cache while all the weights pass by.
const BAND_OPERANDS: usize = 192 << 10;
/// How far ahead of itself a product that reads each weight once asks for them, in bytes.
const STREAM_AHEAD: usize = 4096;

/// Where a product goes.
pub enum Output<'a> {
    Store(&'a mut Rows),
    Add(&'a mut Rows),
    /// The activation of each gate and up, from a matrix whose strips are gate and up in turn.
    Gated(&'a mut Operands, Activation),
    /// GELU, in its tanh form, of the product plus a bias.
    Gelu(&'a mut Operands, &'a [f32]),
}

#[derive(Clone, Copy)]
enum Sink<'a> {
    Floats { rows: Shared, stride: usize, add: bool },
    Gated(OperandWriter, Activation),
    Gelu(OperandWriter, &'a [[[f32; LANES]; 2]]),
}

impl<'a> Output<'a> {
    fn into_sink(self, input: &Operands, outputs: usize) -> Sink<'a> {
        let floats = |out: &mut Rows, add| {
            assert!(input.end() <= out.capacity() && outputs == out.columns(), "the output has another shape");
            Sink::Floats { stride: out.stride(), rows: out.buffer.share(), add }
        };
        match self {
            Self::Store(out) => {
                out.reshape(outputs);
                floats(out, false)
            }
            Self::Add(out) => floats(out, true),
            Self::Gated(out, activation) => {
                assert!(outputs.is_multiple_of(PANEL), "gate and up come in whole strips");
                Sink::Gated(out.rewrite_groups(&input.groups, outputs / 2), activation)
            }
            Self::Gelu(out, bias) => {
                assert!(outputs.is_multiple_of(PANEL) && bias.len() == outputs, "the bias comes in whole panels");
                Sink::Gelu(out.rewrite_groups(&input.groups, outputs), bias.as_chunks().0.as_chunks().0)
            }
        }
    }
}

impl Cpu {
    /// Multiplies each row of `input` by the transpose of `weights`.
    pub fn matmul(&mut self, input: &Operands, weights: &Matrix, output: Output<'_>) {
        self.matmul_groups(input, &[weights], output);
    }

    /// Multiplies each group of rows in `input` by the transpose of its own of `weights`, which are all of one shape.
    pub fn matmul_groups(&mut self, input: &Operands, weights: &[&Matrix], output: Output<'_>) {
        assert_eq!(input.groups.len(), weights.len(), "each group has a matrix");
        let Matrix { rows: outputs, columns, precision, .. } = *weights[0];
        assert!(
            weights.iter().all(|other| (other.rows, other.columns, other.precision) == (outputs, columns, precision))
        );
        // Gated operands come in whole strips; the weights' padding is zero.
        assert_eq!(input.columns.div_ceil(LANES), columns.div_ceil(LANES), "the operands have another shape");
        let (isa, bytes, sink) = (self.isa, &mut self.bytes, output.into_sink(input, outputs));
        let band_operands = match precision {
            // Narrow passes read the left side so slowly that the L3 cache keeps up, and fewer bands read fewer weights.
            Precision::Bf16 if isa.run(NarrowRows) > 0 => 6 * BAND_OPERANDS,
            Precision::Bf16 => BAND_OPERANDS,
            Precision::Int8 => {
                bytes.fill(isa, &mut self.pool, input);
                2 * BAND_OPERANDS
            }
        };
        let groups = input.groups.iter().zip(weights);
        let bands: Vec<_> = groups
            .flat_map(|(rows, &weights)| bands(rows.clone(), columns, band_operands).map(move |rows| (rows, weights)))
            .collect();
        let panels = outputs.div_ceil(PANEL);
        self.pool.run(bands.len() * panels, &|task| {
            let ((rows, weights), panel) = (bands[task / panels].clone(), task % panels);
            match precision {
                Precision::Bf16 => {
                    let product = FloatPanel { left: input, right: weights.panel(panel) };
                    isa.run(BandByPanel { product, weights, rows, panel, sink });
                }
                Precision::Int8 => {
                    let product = BytePanel { left: bytes, right: weights.panel(panel) };
                    isa.run_on_bytes(BandByPanel { product, weights, rows, panel, sink });
                }
            }
        });
    }
}

/// Asks an instruction set for its [`Simd::NARROW_ROWS`].
struct NarrowRows;

impl Kernel for NarrowRows {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> usize {
        S::NARROW_ROWS
    }
}

/// Cuts a group of rows into even bands of whole tiles, each of about `most` operands or fewer.
fn bands(rows: Range<usize>, columns: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let tiles = rows.len().div_ceil(TILE_ROWS);
    let count = (rows.len() * columns).div_ceil(most).min(tiles);
    let edge = move |band: usize| rows.end.min(rows.start + band * tiles / count * TILE_ROWS);
    (0..count).map(move |band| edge(band)..edge(band + 1))
}

/// A whole left side and one panel of weights, in some precision.
pub(crate) trait TileProduct {
    /// Bytes of weights between two calls of [`Lookahead::step`].
    const STEP_BYTES: usize;

    fn weights(&self) -> &[u8];

    /// How many times it passes over the weights for `rows` rows.
    fn passes<S: Simd>(rows: usize) -> usize;

    /// # Safety
    /// The left side must have `rows` rows in that tile, and be as wide as the weights.
    unsafe fn multiply<S: Simd>(&self, s: S, tile: usize, rows: usize, ahead: &mut Lookahead, out: &mut Sums);
}

struct BandByPanel<'a, P> {
    product: P,
    weights: &'a Matrix,
    /// Starts a tile.
    rows: Range<usize>,
    panel: usize,
    sink: Sink<'a>,
}

#[repr(align(64))]
pub(crate) struct Sums(pub(crate) [[[f32; LANES]; 2]; TILE_ROWS]);

impl<P: TileProduct> Kernel for BandByPanel<'_, P> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut ahead = Lookahead::new(self.product.weights(), P::STEP_BYTES, P::passes::<S>(self.rows.len()));
        let mut sums = Sums([[[0.0; LANES]; 2]; TILE_ROWS]);
        let (bias, scale) = (self.weights.bias.as_ref().map(|bias| &bias[self.panel]), self.weights.scale);
        for first in self.rows.clone().step_by(TILE_ROWS) {
            let rows = TILE_ROWS.min(self.rows.end - first);
            self.sink.prepare(first..first + rows, self.panel);
            // SAFETY: `matmul` checked the shapes, and this task alone owns these rows of this panel's outputs.
            unsafe {
                self.product.multiply(s, first / TILE_ROWS, rows, &mut ahead, &mut sums);
                for (row, sums) in (first..).zip(&sums.0[..rows]) {
                    let mut sums = [s.load(&sums[0]), s.load(&sums[1])];
                    if let Some(bias) = bias {
                        sums = [s.add(sums[0], s.load(&bias[0])), s.add(sums[1], s.load(&bias[1]))];
                    }
                    self.sink.put(s, row, self.panel, [s.mul(sums[0], s.splat(scale)), s.mul(sums[1], s.splat(scale))]);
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
            Self::Gated(out, activation) => {
                // SAFETY: as above.
                unsafe { s.store_operands(out.at(row, panel * LANES), activation.gate(s, sums[0], sums[1])) }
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

    /// A step of one of several passes, which moves no further than a cache line.
    #[inline(always)]
    pub(crate) fn short_step(&mut self) {
        prefetch(self.at);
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
    fn passes<S: Simd>(rows: usize) -> usize {
        passes::<S>(rows)
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd>(&self, s: S, tile: usize, rows: usize, ahead: &mut Lookahead, out: &mut Sums) {
        let left = self.left.at(tile * TILE_ROWS, 0);
        // SAFETY: the caller's promise.
        unsafe {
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
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        let (groups, _) = self.pairs.as_chunks::<{ PANEL / 2 * PANEL }>();
        for (group, pairs) in groups.iter().enumerate() {
            for step in 0..PANEL / 2 {
                if A::WHOLE {
                    self.ahead.step();
                } else {
                    self.ahead.short_step();
                    prefetch_near(left.wrapping_add((group + 1) * GROUP).cast::<u8>().wrapping_add(step * A::ROWS * 8));
                }
                if A::ROWS == TILE_ROWS {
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
                    sums.add::<false>(s, left.add(group * GROUP + 2 * step), [right, right.add(LANES)]);
                }
            }
        }
    }
}
