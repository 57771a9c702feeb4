//! Fused causal attention over paged KV.
//!
//! The context is cut into windows at fixed absolute positions. For each query, a window yields its own maximum,
//! weight sum and weighted values, and these are merged in order. Tokens past a query's position get a weight of
//! exactly zero, so its result is the same whichever queries share its tile and however far their contexts reach.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::kv::{KvCache, PAGE_TOKENS, Slot};
use crate::pages::{Keys, Values, maximum, put_query};
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{EXP2_COARSE, EXP2_FINE, Kernel, LANES, Simd};
use crate::tile::{GROUP, PANEL, TILE_ROWS, product};
use crate::{Cpu, MAX_HEAD_DIM};

/// Tokens in a window. Changing it changes the last bits of every result.
const WINDOW: usize = 256;
/// Tiles of queries that use a window's KV while it is in the nearest caches.
const TASK_TILES: usize = 4;
const TASK_QUERIES: usize = TASK_TILES * TILE_ROWS;

/// Consecutive rows of a batch that belong to one sequence.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// Each row's position, ascending. A row attends to every position up to its own.
    pub positions: &'a [u32],
    /// The blocks that hold the sequence's KV.
    pub blocks: &'a [u32],
}

impl Cpu {
    /// Each row of `rows` starts with `heads` rotated query heads. Makes `out` their attention over `layer` of `kv`.
    pub fn attention(
        &mut self,
        rows: &Rows,
        heads: usize,
        batch: &[Queries<'_>],
        kv: &KvCache,
        layer: usize,
        out: &mut Operands,
    ) {
        let shape = kv.shape();
        assert!(heads.is_multiple_of(shape.heads), "query heads share KV heads evenly");
        let sharing = heads / shape.heads;
        let out = out.rewrite(batch.iter().map(|sequence| sequence.positions.len()).sum(), heads * shape.head_dim);
        let (mut tasks, mut first_row) = (Vec::new(), 0);
        for &sequence in batch {
            assert!(sequence.positions.is_sorted(), "positions ascend");
            let count = sequence.positions.len() * sharing;
            for head in 0..shape.heads {
                for first in (0..count).step_by(TASK_QUERIES) {
                    let queries = first..count.min(first + TASK_QUERIES);
                    tasks.push(Task { rows, first_row, sequence, kv, layer, head, sharing, queries, out });
                }
            }
            first_row += sequence.positions.len();
        }
        let isa = self.isa;
        self.pool.run(tasks.len(), &|task| isa.run(&tasks[task]));
    }
}

/// Some of the queries that read one KV head of one sequence.
struct Task<'a> {
    rows: &'a Rows,
    first_row: usize,
    sequence: Queries<'a>,
    kv: &'a KvCache,
    layer: usize,
    head: usize,
    /// Query heads for each KV head.
    sharing: usize,
    /// Query `i` is of token `i / sharing` and the head `i % sharing` among those.
    queries: Range<usize>,
    out: OperandWriter,
}

type Lanes = [f32; LANES];

/// One tile of queries, and what the windows so far add up to for each.
#[repr(C, align(64))]
struct Tile {
    operands: [MaybeUninit<f32>; TILE_ROWS * MAX_HEAD_DIM],
    /// For each query, its weighted values.
    values: [MaybeUninit<Lanes>; TILE_ROWS * MAX_HEAD_DIM / LANES],
    /// For each query, its weights summed by lane.
    weights: [MaybeUninit<Lanes>; TILE_ROWS],
}

/// One window's results for one tile.
#[repr(C, align(64))]
struct Partial {
    scores: [[MaybeUninit<f32>; WINDOW]; TILE_ROWS],
    operands: [MaybeUninit<f32>; TILE_ROWS * WINDOW],
    tile: Tile,
}

impl Kernel for &Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut memory = MaybeUninit::<([Tile; TASK_TILES], Partial)>::uninit();
        // SAFETY: every field is itself `MaybeUninit`.
        let (tiles, partial) = unsafe { memory.assume_init_mut() };
        let mut positions = [0; TASK_QUERIES];
        let positions = &mut positions[..self.queries.len()];
        let mut maxima = [[f32::NEG_INFINITY; LANES]; TASK_TILES];
        for (index, query) in self.queries.clone().enumerate() {
            positions[index] = self.sequence.positions[query / self.sharing] as usize;
            self.begin(s, query, &mut tiles[index / TILE_ROWS], index % TILE_ROWS);
        }
        let end = positions[positions.len() - 1] + 1;
        for start in (0..end).step_by(WINDOW) {
            let window = Window::new(self, start..end.min(start + WINDOW));
            for ((tile, maxima), positions) in tiles.iter_mut().zip(&mut maxima).zip(positions.chunks(TILE_ROWS)) {
                if positions[positions.len() - 1] >= start {
                    // SAFETY: `begin` filled a row of the tile for each position, and the window reaches the last.
                    unsafe {
                        let window_maxima = window.attend(s, tile, positions, partial);
                        merge(s, tile, maxima, &partial.tile, &window_maxima, positions.len(), window.width);
                    }
                }
            }
        }
        for (index, query) in self.queries.clone().enumerate() {
            // SAFETY: `begin` filled this row.
            unsafe { self.finish(s, query, &tiles[index / TILE_ROWS], index % TILE_ROWS) };
        }
    }
}

impl Task<'_> {
    /// A query's row in the batch, and its first column there.
    #[inline(always)]
    fn place(&self, query: usize) -> (usize, usize) {
        let head = self.head * self.sharing + query % self.sharing;
        (self.first_row + query / self.sharing, head * self.kv.shape().head_dim)
    }

    /// Puts a query in a tile's `slot`, with nothing added up yet.
    #[inline(always)]
    fn begin<S: Simd>(&self, s: S, query: usize, tile: &mut Tile, slot: usize) {
        let (dim, width) = (self.kv.shape().head_dim, self.kv.shape().padded_dim());
        let (row, column) = self.place(query);
        // SAFETY: a tile has room for the widest head.
        unsafe { put_query(s, &self.rows.row(row)[column..][..dim], tile.operands.as_mut_ptr().cast(), slot) };
        for index in 0..width / LANES {
            tile.values[slot * width / LANES + index].write([0.0; LANES]);
        }
        tile.weights[slot].write([0.0; LANES]);
    }

    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, query: usize, tile: &Tile, slot: usize) {
        let (dim, width) = (self.kv.shape().head_dim, self.kv.shape().padded_dim());
        let (row, column) = self.place(query);
        // SAFETY: the slot is filled; `attention` checked the output's shape, and this task alone has this query.
        unsafe {
            let scale = s.splat(s.sum(s.load(tile.weights[slot].assume_init_ref())).recip());
            for (index, values) in tile.values[slot * width / LANES..][..dim / LANES].iter().enumerate() {
                let mean = s.mul(s.load(values.assume_init_ref()), scale);
                s.store_operands(self.out.at(row, column + index * LANES), mean);
            }
        }
    }
}

/// The pages of one window.
struct Window {
    start: usize,
    /// Entries past the context repeat its last page; their scores are masked.
    pages: [*const u32; WINDOW / PAGE_TOKENS],
    /// The padded head size.
    width: usize,
}

impl Window {
    #[inline(always)]
    fn new(task: &Task<'_>, tokens: Range<usize>) -> Self {
        let shape = task.kv.shape();
        let mut pages = [std::ptr::null(); WINDOW / PAGE_TOKENS];
        for (index, page) in pages.iter_mut().enumerate() {
            let position = (tokens.start + index * PAGE_TOKENS).min(tokens.end - 1);
            *page = task.kv.page(task.layer, task.head, Slot::of(task.sequence.blocks, shape.block_size, position));
        }
        Self { start: tokens.start, pages, width: shape.padded_dim() }
    }

    /// Leaves the window's weights and weighted values in `partial.tile`, and returns the maxima that they are
    /// relative to. A query that lies before the window gets zeros.
    #[inline(always)]
    unsafe fn attend<S: Simd>(&self, s: S, tile: &Tile, positions: &[usize], partial: &mut Partial) -> Lanes {
        let rows = positions.len();
        let tokens = WINDOW.min(positions[rows - 1] + 1 - self.start);
        let padded = tokens.next_multiple_of(PANEL);
        let weights = partial.operands.as_mut_ptr().cast::<S::Operand>();
        let mut maxima = [f32::NEG_INFINITY; LANES];
        // SAFETY: each stage reads only what the one before it wrote: `rows` rows of `padded` tokens.
        unsafe {
            for group in 0..padded / PANEL {
                let pages = [self.pages[2 * group], self.pages[2 * group + 1]];
                let scores = partial.scores.as_mut_ptr().cast::<f32>().add(group * PANEL);
                product(s, tile.operands.as_ptr().cast(), rows, &mut Keys { pages, width: self.width }, scores, WINDOW);
            }
            for (row, &position) in positions.iter().enumerate() {
                let scores = partial.scores[row][..padded].assume_init_mut();
                scores[(position + 1).saturating_sub(self.start).min(padded)..].fill(f32::NEG_INFINITY);
                maxima[row] = maximum(s, scores);
            }
            for (row, &maximum) in maxima[..rows].iter().enumerate() {
                let scores = partial.scores[row][..padded].assume_init_ref();
                let sum = exponentiate(s, scores, maximum, weights.add(row * PANEL));
                s.store(partial.tile.weights[row].write([0.0; LANES]), sum);
            }
            let pages = &self.pages[..tokens.div_ceil(PAGE_TOKENS)];
            for dim in (0..self.width).step_by(PANEL) {
                let mut values = Values { pages, offset: (self.width + dim) * PAGE_TOKENS / 2 };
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
}

/// Writes `2^(score − maximum)` as one row of a tile of operands, and returns the sums by lane.
#[inline(always)]
unsafe fn exponentiate<S: Simd>(s: S, scores: &[f32], maximum: f32, row: *mut S::Operand) -> S::Vector {
    let (maximum, mut sum) = (s.splat(maximum), s.splat(0.0));
    for (group, [low, high]) in scores.as_chunks().0.as_chunks().0.iter().enumerate() {
        let low = s.exp2(s.sub(s.load(low), maximum), EXP2_COARSE);
        let high = s.exp2(s.sub(s.load(high), maximum), EXP2_COARSE);
        sum = s.add(sum, s.add(low, high));
        // SAFETY: the tile is as wide as a window.
        unsafe { s.store_operands_twice(row.add(group * GROUP), low, high) };
    }
    sum
}

/// Adds a window's results to a tile's, on the scale of the larger maximum.
#[inline(always)]
unsafe fn merge<S: Simd>(
    s: S,
    tile: &mut Tile,
    maxima: &mut Lanes,
    window: &Tile,
    window_maxima: &Lanes,
    rows: usize,
    width: usize,
) {
    let merged = s.max(s.load(maxima), s.load(window_maxima));
    let (mut old, mut new) = ([0.0; LANES], [0.0; LANES]);
    s.store(&mut old, s.exp2(s.sub(s.load(maxima), merged), EXP2_FINE));
    s.store(&mut new, s.exp2(s.sub(s.load(window_maxima), merged), EXP2_FINE));
    s.store(maxima, merged);
    for row in 0..rows {
        let values = row * width / LANES..(row + 1) * width / LANES;
        let sums = tile.values[values.clone()].iter_mut().zip(&window.values[values]);
        for (sum, part) in sums.chain([(&mut tile.weights[row], &window.weights[row])]) {
            // SAFETY: both tiles have `rows` filled rows.
            let (sum, part) = unsafe { (sum.assume_init_mut(), part.assume_init_ref()) };
            s.store(sum, s.mul_add(s.load(sum), s.splat(old[row]), s.mul(s.load(part), s.splat(new[row]))));
        }
    }
}
