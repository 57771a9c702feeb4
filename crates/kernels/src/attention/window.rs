//! One window of the context, attended to by some rows of one tile of queries.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Head, WINDOW};
use crate::MAX_HEAD_DIM;
use crate::heads::Heads;
use crate::kv::{PAGE_TOKENS, Slot};
use crate::pages::{Keys, Values, maximum, scaled};
use crate::simd::{EXP2_COARSE, EXP2_FINE, LANES, Simd};
use crate::tile::{Element, GROUP, PANEL, TILE_ROWS, product};

pub(super) type Lanes = [f32; LANES];

/// One tile of queries, and what the windows so far add up to for each.
#[repr(C, align(64))]
pub(super) struct Tile {
    pub(super) operands: [MaybeUninit<f32>; TILE_ROWS * MAX_HEAD_DIM],
    /// For each query, its weighted values.
    pub(super) values: [MaybeUninit<Lanes>; TILE_ROWS * MAX_HEAD_DIM / LANES],
    /// For each query, its weights summed by lane.
    pub(super) weights: [MaybeUninit<Lanes>; TILE_ROWS],
}

/// One window's results for one tile.
#[repr(C, align(64))]
pub(super) struct Partial {
    scores: [[MaybeUninit<f32>; WINDOW]; TILE_ROWS],
    operands: [MaybeUninit<f32>; TILE_ROWS * WINDOW],
    tile: Tile,
}

/// The pages of one window.
pub(super) struct Window<'a, E> {
    heads: &'a Heads,
    /// It starts at a multiple of [`PANEL`], so leaving out tokens that have no weight changes no sum's order.
    tokens: Range<usize>,
    /// Entries outside the context repeat its nearest page; their scores are masked.
    pages: [*const E; WINDOW / PAGE_TOKENS],
    /// The pages after those, whose keys are fetched meanwhile.
    next: [*const E; WINDOW / PAGE_TOKENS],
    /// The padded head size.
    width: usize,
}

impl<'a, E: Element> Window<'a, E> {
    /// The first window of `tokens`.
    #[inline(always)]
    pub(super) fn new(
        Head { kv, layer, head }: Head<'_>,
        heads: &'a Heads,
        blocks: &[u32],
        tokens: Range<usize>,
    ) -> Self {
        let (start, end) = (tokens.start / PANEL * PANEL, (tokens.start / WINDOW + 1) * WINDOW);
        let [pages, next] = [start..tokens.end.min(end), end..tokens.end].map(|span| {
            std::array::from_fn(|index| {
                let position = (span.start + index * PAGE_TOKENS).clamp(tokens.start, span.end - 1);
                kv.page(layer, head, Slot::of(blocks, kv.shape().block_size, position))
            })
        });
        Self { heads, tokens: start..tokens.end.min(end), pages, next, width: kv.shape().padded_dim() }
    }

    /// Adds the window to the queries in a tile's slots from `first` on, one for each of `positions`.
    ///
    /// # Safety
    /// Those slots must be filled, and the window must reach each position that is within its span.
    #[inline(always)]
    pub(super) unsafe fn add<S: Simd>(
        &self,
        s: S,
        (tile, maxima): (&mut Tile, &mut Lanes),
        first: usize,
        positions: &[usize],
        partial: &mut Partial,
    ) {
        if positions
            .iter()
            .any(|&position| position >= self.tokens.start && self.heads.horizon(position) < self.tokens.end)
        {
            // SAFETY: the caller's promise.
            unsafe {
                let own = self.attend(s, tile, first, positions, partial);
                merge(s, tile, maxima, &partial.tile, &own, first..first + positions.len(), self.width);
            }
        }
    }

    /// Leaves the window's weights and weighted values in the first rows of `partial.tile`, and returns, by slot, the
    /// maxima that they are relative to. A query that sees none of the window gets zeros.
    #[inline(always)]
    unsafe fn attend<S: Simd>(
        &self,
        s: S,
        tile: &Tile,
        first: usize,
        positions: &[usize],
        partial: &mut Partial,
    ) -> Lanes {
        let (rows, start) = (positions.len(), self.tokens.start);
        let tokens = self.tokens.len().min(positions.iter().max().map_or(0, |last| last + 1 - start));
        let padded = tokens.next_multiple_of(PANEL);
        let weights = partial.operands.as_mut_ptr().cast::<S::Operand>();
        let mut maxima = [f32::NEG_INFINITY; LANES];
        // SAFETY: each stage reads only what the one before it wrote: `rows` rows of `padded` tokens.
        unsafe {
            for group in 0..padded / PANEL {
                let pages = [self.pages[2 * group], self.pages[2 * group + 1]];
                let scores = partial.scores.as_mut_ptr().cast::<f32>().add(group * PANEL);
                let queries = tile.operands.as_ptr().cast::<S::Operand>().add(first * PANEL);
                Keys { pages, width: self.width }.score(s, queries, rows, scores, WINDOW);
            }
            for (row, &position) in positions.iter().enumerate() {
                let scores = partial.scores[row][..padded].assume_init_mut();
                scores[..self.heads.horizon(position).saturating_sub(start).min(padded)].fill(f32::NEG_INFINITY);
                scores[(position + 1).saturating_sub(start).min(padded)..].fill(f32::NEG_INFINITY);
                maxima[first + row] = maximum(s, scores);
            }
            for (row, &maximum) in maxima[first..][..rows].iter().enumerate() {
                let scores = partial.scores[row][..padded].assume_init_ref();
                let sum = self.exponentiate(s, scores, maximum, weights.add(row * PANEL));
                s.store(partial.tile.weights[row].write([0.0; LANES]), sum);
            }
            let pages = &self.pages[..tokens.div_ceil(PAGE_TOKENS)];
            for dim in (0..self.width).step_by(PANEL) {
                let mut values = Values { pages, next: &self.next, width: self.width, dim };
                product(
                    s,
                    weights,
                    rows,
                    &mut values,
                    partial.tile.values.as_mut_ptr().cast::<f32>().add(dim),
                    self.width,
                );
            }
        }
        maxima
    }

    /// Writes `2^(score − maximum)` as one row of a tile of operands, each times the scale of its token's value. Returns
    /// the sums by lane, without those scales.
    #[inline(always)]
    unsafe fn exponentiate<S: Simd>(&self, s: S, scores: &[f32], maximum: f32, row: *mut S::Operand) -> S::Vector {
        let (maximum, mut sum) = (s.splat(maximum), s.splat(0.0));
        let groups = scores.as_chunks().0.as_chunks().0.iter().zip(self.pages.as_chunks().0);
        for (group, ([low, high], &[first, second])) in groups.enumerate() {
            let low = s.exp2(s.sub(s.load(low), maximum), EXP2_COARSE);
            let high = s.exp2(s.sub(s.load(high), maximum), EXP2_COARSE);
            sum = s.add(sum, s.add(low, high));
            // SAFETY: these are pages of that width, and the tile is as wide as a window.
            unsafe {
                let (low, high) = (scaled(s, low, first, self.width, 1), scaled(s, high, second, self.width, 1));
                s.store_operands_twice(row.add(group * GROUP), low, high);
            }
        }
        sum
    }
}

/// Adds a window's results to a tile's, on the scale of the larger maximum.
#[inline(always)]
unsafe fn merge<S: Simd>(
    s: S,
    tile: &mut Tile,
    maxima: &mut Lanes,
    window: &Tile,
    window_maxima: &Lanes,
    slots: Range<usize>,
    width: usize,
) {
    let merged = s.max(s.load(maxima), s.load(window_maxima));
    let (mut old, mut new) = ([0.0; LANES], [0.0; LANES]);
    s.store(&mut old, s.exp2(s.sub(s.load(maxima), merged), EXP2_FINE));
    s.store(&mut new, s.exp2(s.sub(s.load(window_maxima), merged), EXP2_FINE));
    s.store(maxima, merged);
    for (row, slot) in slots.enumerate() {
        let values = |row: usize| row * width / LANES..(row + 1) * width / LANES;
        let sums = tile.values[values(slot)].iter_mut().zip(&window.values[values(row)]);
        for (sum, part) in sums.chain([(&mut tile.weights[slot], &window.weights[row])]) {
            // SAFETY: both tiles have these rows filled.
            let (sum, part) = unsafe { (sum.assume_init_mut(), part.assume_init_ref()) };
            s.store(sum, s.mul_add(s.load(sum), s.splat(old[slot]), s.mul(s.load(part), s.splat(new[slot]))));
        }
    }
}
