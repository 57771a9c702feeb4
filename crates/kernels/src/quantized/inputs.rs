//! Activations as bytes: the left side of a product with quantized weights.
//!
//! They lie as `[band][block][tile][group]`, which is the order in which a product reads them. A group of a tile is
//! a [`Head`] and then a [`Dot`] for each 16 columns.

use std::ops::Range;

use super::{BLOCK, Grid, ROTATION};
use crate::buffer::Shared;
use crate::bytes::DOT_STEPS;
use crate::hadamard::hadamard;
use crate::rows::Operands;
use crate::simd::{Kernel, LANES, ROUNDER, Simd};
use crate::tile::{PANEL, TILE_ROWS};
use crate::{Isa, Pool};

pub(super) const DOT_COLUMNS: usize = 4 * DOT_STEPS;

/// The bytes of each row for one call of `Bytes::dot`.
pub(super) type Dot = [[u8; DOT_COLUMNS]; TILE_ROWS];

/// What a group says of each row.
#[repr(C)]
pub(super) struct Head {
    pub(super) scales: [f32; TILE_ROWS],
    /// The sum of a row's bytes times the grid's bias, negated.
    pub(super) excess: [u32; TILE_ROWS],
    /// The sum of a row's values, which meets the weights' offset.
    pub(super) totals: [f32; TILE_ROWS],
}

impl Head {
    #[inline(always)]
    pub(super) fn of(group: &[u32]) -> &Self {
        // SAFETY: it is that many words, and any bits are a value of each.
        unsafe { &*group[..size_of::<Self>() / size_of::<u32>()].as_ptr().cast() }
    }
}

/// The words in a group of a tile, its head included.
pub(super) const fn group_words(columns: usize) -> usize {
    TILE_ROWS * columns / 4 + size_of::<Head>() / size_of::<u32>()
}

/// The activations on each grid that a product needs. Each grows to the largest that it has held.
#[derive(Default)]
pub(crate) struct Inputs([Vec<u32>; Grid::ALL.len()]);

impl Inputs {
    /// `bands` are the rows in use, in order.
    pub(crate) fn fill(&mut self, isa: Isa, pool: &mut Pool, grid: Grid, input: &Operands, bands: &[Range<usize>]) {
        let (words, tiles) = (&mut self.0[grid as usize], input.end().div_ceil(TILE_ROWS));
        words.resize(words.len().max(tiles * tile_words(grid, input.columns)), 0);
        let (words, blocks) = (Shared::of(words), input.columns.div_ceil(BLOCK));
        // The sums of these codes fit 16 bits as they are.
        let limit_pairs = isa.has_short_sums() && grid != Grid::Plain5;
        pool.run(tiles * blocks, &|task| {
            let (first, block) = (task / blocks * TILE_ROWS, task % blocks);
            let band = &bands[bands.partition_point(|band| band.end <= first)];
            let columns = block * BLOCK..input.columns.min((block + 1) * BLOCK);
            let within = (first - band.start) / TILE_ROWS * tile_words(grid, columns.len());
            let into = words.at(start(grid, input.columns, band, columns.start) + within);
            isa.run(Round { input, rows: first..band.end.min(first + TILE_ROWS), columns, grid, limit_pairs, into });
        });
    }

    /// The tiles of a band, in the block that starts at column `first` of `columns`.
    #[inline(always)]
    pub(super) fn block(&self, grid: Grid, columns: usize, band: &Range<usize>, first: usize) -> &[u32] {
        let len = band.len().div_ceil(TILE_ROWS) * tile_words(grid, BLOCK.min(columns - first));
        &self.0[grid as usize][start(grid, columns, band, first)..][..len]
    }
}

#[inline(always)]
fn tile_words(grid: Grid, columns: usize) -> usize {
    grid.groups(columns) * group_words(grid.group())
}

#[inline(always)]
fn start(grid: Grid, columns: usize, band: &Range<usize>, first: usize) -> usize {
    band.start / TILE_ROWS * tile_words(grid, columns) + band.len().div_ceil(TILE_ROWS) * tile_words(grid, first)
}

/// One block of one tile.
struct Round<'a> {
    input: &'a Operands,
    rows: Range<usize>,
    columns: Range<usize>,
    grid: Grid,
    /// Also keep the sum of each two neighbours within ±128, so that their products with any codes fit 16 bits.
    limit_pairs: bool,
    into: *mut u32,
}

impl Kernel for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.grid.group() / LANES {
            1 => self.groups::<S, 1>(s),
            2 => self.groups::<S, 2>(s),
            _ => self.groups::<S, 4>(s),
        }
    }
}

impl Round<'_> {
    /// A group is `N` vectors.
    #[inline(always)]
    fn groups<S: Simd, const N: usize>(&self, s: S) {
        let (width, rotated) = (self.input.columns.next_multiple_of(PANEL), N * LANES == ROTATION);
        for (group, first) in self.columns.clone().step_by(N * LANES).enumerate() {
            // SAFETY: `fill` made room for this group, and no other task has it.
            let (head, dots) = unsafe {
                let head = self.into.add(group * group_words(N * LANES)).cast::<Head>();
                (&mut *head, &mut *head.add(1).cast::<[Dot; N]>())
            };
            for (slot, row) in (0..TILE_ROWS).zip(self.rows.clone()) {
                let mut values = [s.splat(0.0); N];
                for (part, vector) in values.iter_mut().enumerate() {
                    if first + part * LANES < width {
                        // SAFETY: this row and column are within the operands.
                        *vector = unsafe { s.load_operands(self.input.at(row, first + part * LANES)) };
                    }
                }
                let values = if rotated { hadamard(s, values) } else { values };
                let (step, mut sum) = (self.step(s, values), s.splat(0.0));
                for (dot, vector) in dots.iter_mut().zip(values) {
                    let (rounded, mut floats) =
                        (s.mul_add(vector, s.splat(step.recip()), s.splat(ROUNDER)), [0.0; LANES]);
                    s.store(&mut floats, rounded);
                    for (byte, float) in dot[slot].iter_mut().zip(floats) {
                        *byte = float.to_bits() as u8;
                    }
                    sum = s.add(sum, s.sub(rounded, s.splat(ROUNDER)));
                }
                // Turning both sides multiplied their product by the size of a group.
                let (scale, sum) = (if rotated { step / ROTATION as f32 } else { step }, s.sum(sum));
                (head.scales[slot], head.totals[slot]) = (scale, scale * sum);
                head.excess[slot] =
                    (ROUNDER - sum * f32::from(self.grid.bias())).to_bits().wrapping_sub(ROUNDER.to_bits());
            }
        }
    }

    /// The least scale at which every value fits a byte. Never zero.
    #[inline(always)]
    fn step<S: Simd, const N: usize>(&self, s: S, values: [S::Vector; N]) -> f32 {
        let (mut most, mut least) = (values[0], values[0]);
        for vector in values {
            let reach = if self.limit_pairs { s.add(vector, s.swap::<1>(vector)) } else { vector };
            (most, least) = (s.max(most, s.max(vector, reach)), s.min(least, s.min(vector, reach)));
        }
        (s.largest(s.max(most, s.sub(s.splat(0.0), least))) * (1.0 / 127.0)).max(1e-18)
    }
}
