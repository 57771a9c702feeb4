//! Products of activations with packed weights, fused with what follows them.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};

use crate::Cpu;
use crate::activation::{Activation, gelu};
use crate::buffer::Shared;
use crate::matrix::{Format, Matrix};
use crate::quantized::{BAND_ROWS, Grid, with_product};
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{Kernel, LANES, Simd, prefetch, prefetch_near};
use crate::tile::{Accumulators, Element, GROUP, PANEL, Panel, TILE_ROWS, passes, product};

/// Operands in a band: the rows that stay in the L2 cache while all the weights pass by.
const BAND_OPERANDS: usize = 192 << 10;
/// How far ahead of itself a product that reads each weight once asks for them, in bytes.
pub(crate) const STREAM_AHEAD: usize = 4096;

/// The sums of one row with one panel.
pub(crate) type RowSums = [[f32; LANES]; 2];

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
        let Matrix { rows: outputs, columns, .. } = *weights[0];
        assert!(weights.iter().all(|other| (other.rows, other.columns) == (outputs, columns)));
        // Gated operands come in whole strips; the weights' padding is zero.
        assert_eq!(input.columns.div_ceil(LANES), columns.div_ceil(LANES), "the operands have another shape");
        let (isa, sink) = (self.isa, output.into_sink(input, outputs));
        let band_rows = match grids_of(weights).next() {
            Some(_) => BAND_ROWS.min(3 * BAND_OPERANDS / columns),
            // Narrow passes read the left side so slowly that the L3 cache keeps up, and fewer bands read fewer weights.
            None if isa.run(NarrowRows) > 0 => 6 * BAND_OPERANDS / columns,
            None => BAND_OPERANDS / columns,
        };
        let groups = input.groups.iter().zip(weights);
        let (bands, weights): (Vec<_>, Vec<&Matrix>) =
            groups.flat_map(|(rows, &weights)| bands(rows.clone(), band_rows).map(move |rows| (rows, weights))).unzip();
        grids_of(&weights).for_each(|grid| self.inputs.fill(isa, &mut self.pool, grid, input, &bands));
        let (panels, inputs) = (outputs.div_ceil(PANEL), &self.inputs);
        self.pool.run(bands.len() * panels, &|task| {
            let (rows, weights, panel) = (&bands[task / panels], weights[task / panels], task % panels);
            let (outlet, (format, packed)) = (Outlet { sink, weights, panel }, weights.panel(panel));
            match format {
                Format::Bf16 => isa.run(BandByPanel::<bf16> { input, rows, right: cast_slice(packed), outlet }),
                Format::F16 => isa.run(BandByPanel::<f16> { input, rows, right: cast_slice(packed), outlet }),
                Format::Quantized(quants) => {
                    sink.prepare(rows.clone(), panel);
                    let finish = |sums: &[RowSums]| isa.run(Finish { outlet, first: rows.start, sums });
                    with_product(isa, (inputs, rows), (quants, packed), columns, finish);
                }
            }
        });
    }
}

/// The grids on which any of these matrices needs its activations.
fn grids_of(weights: &[&Matrix]) -> impl Iterator<Item = Grid> {
    Grid::ALL.into_iter().filter(|&grid| weights.iter().any(|weights| weights.uses(grid)))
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

/// Cuts a group of rows into even bands of whole tiles, each of one tile or at most `most` rows.
fn bands(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let tiles = rows.len().div_ceil(TILE_ROWS);
    let count = tiles.div_ceil((most / TILE_ROWS).max(1));
    let edge = move |band: usize| rows.end.min(rows.start + band * tiles / count * TILE_ROWS);
    (0..count).map(move |band| edge(band)..edge(band + 1))
}

/// The product of some rows, the first of which starts a tile, with a panel of floats.
struct BandByPanel<'a, E> {
    input: &'a Operands,
    rows: &'a Range<usize>,
    right: &'a [E],
    outlet: Outlet<'a>,
}

#[repr(align(64))]
struct TileSums([RowSums; TILE_ROWS]);

impl<E: Element> Kernel for BandByPanel<'_, E> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut weights =
            Weights { elements: self.right, ahead: Lookahead::new(self.right, passes::<S>(self.rows.len())) };
        let mut sums = TileSums([[[0.0; LANES]; 2]; TILE_ROWS]);
        for first in self.rows.clone().step_by(TILE_ROWS) {
            let rows = TILE_ROWS.min(self.rows.end - first);
            self.outlet.sink.prepare(first..first + rows, self.outlet.panel);
            // SAFETY: `matmul` checked the shapes.
            unsafe { product(s, self.input.at(first, 0), rows, &mut weights, sums.0.as_mut_ptr().cast(), PANEL) };
            Finish { outlet: self.outlet, first, sums: &sums.0[..rows] }.run(s);
        }
    }
}

/// Where the sums with one panel go.
#[derive(Clone, Copy)]
struct Outlet<'a> {
    sink: Sink<'a>,
    weights: &'a Matrix,
    panel: usize,
}

/// Gives the sums of the rows from `first` on their bias and scale, and puts them in their place.
struct Finish<'a> {
    outlet: Outlet<'a>,
    first: usize,
    sums: &'a [RowSums],
}

impl Kernel for Finish<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Outlet { sink, weights, panel } = self.outlet;
        let (bias, scale) = (weights.bias.as_ref().map(|bias| &bias[panel]), s.splat(weights.scale));
        for (row, sums) in (self.first..).zip(self.sums) {
            let mut sums = [s.load(&sums[0]), s.load(&sums[1])];
            if let Some(bias) = bias {
                sums = [s.add(sums[0], s.load(&bias[0])), s.add(sums[1], s.load(&bias[1]))];
            }
            // SAFETY: `matmul` checked the shapes, and this task alone owns these rows of this panel's outputs.
            unsafe { sink.put(s, row, panel, [s.mul(sums[0], scale), s.mul(sums[1], scale)]) };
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
struct Lookahead {
    at: *const u8,
    /// Bytes that it moves in each step, so that it covers one panel in all the passes together.
    pace: usize,
}

impl Lookahead {
    #[inline(always)]
    fn new<E>(panel: &[E], passes: usize) -> Self {
        let lead = if passes == 1 { STREAM_AHEAD } else { size_of_val(panel) };
        Self { at: panel.as_ptr().cast::<u8>().wrapping_add(lead), pace: size_of::<[E; 2 * PANEL]>().div_ceil(passes) }
    }

    #[inline(always)]
    fn step(&mut self) {
        prefetch(self.at);
        prefetch(self.at.wrapping_add(64));
        self.at = self.at.wrapping_add(self.pace);
    }

    /// A step of one of several passes, which moves no further than a cache line.
    #[inline(always)]
    fn short_step(&mut self) {
        prefetch(self.at);
        self.at = self.at.wrapping_add(self.pace);
    }
}

struct Weights<'a, E> {
    elements: &'a [E],
    ahead: Lookahead,
}

impl<E: Element> Panel for Weights<'_, E> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        let (groups, _) = self.elements.as_chunks::<{ PANEL * PANEL }>();
        for (group, elements) in groups.iter().enumerate() {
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
                    let right = elements.as_ptr().add(2 * step * PANEL);
                    sums.add(s, left.add(group * GROUP + 2 * step), [right, right.add(2 * LANES)]);
                }
            }
        }
    }
}
