//! How much attention each token of a context receives from the tokens that follow it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use half::{bf16, f16};

use crate::heads::Heads;
use crate::kv::{KvCache, KvElement, PAGE_TOKENS, Slot};
use crate::pages::{Keys, maximum, put_query};
use crate::rows::Rows;
use crate::simd::{EXP2_FINE, Kernel, LANES, ROUNDER, Simd};
use crate::tile::{Element, PANEL, TILE_ROWS};
use crate::{Cpu, MAX_HEAD_DIM};

/// A weight of 1 in fixed point.
const ONE: f32 = (1 << 22) as f32;

/// For each token of a context, the sum of its softmax weights among that context. The sums are integers, so they do
/// not depend on the order in which queries, heads and layers are added.
#[derive(Debug)]
pub struct Received(Box<[AtomicU64]>);

impl Received {
    /// For the first `context` tokens of a sequence.
    pub fn new(context: usize) -> Self {
        Self((0..context).map(|_| AtomicU64::new(0)).collect())
    }

    pub fn context(&self) -> usize {
        self.0.len()
    }

    /// `weight` is in fixed point.
    pub fn add(&self, token: usize, weight: u32) {
        self.0[token].fetch_add(weight.into(), Relaxed);
    }

    /// Each token's share of all the attention: its mean weight over queries, heads and layers.
    pub fn shares(&self) -> Vec<f32> {
        let sums = self.0.iter().map(|sum| sum.load(Relaxed) as f64);
        let total = sums.clone().sum::<f64>().max(1.0);
        sums.map(|sum| (sum / total) as f32).collect()
    }
}

/// Rows of a batch, each of which starts with rotated query heads, and the blocks of their sequence.
#[derive(Clone)]
pub struct Readers<'a> {
    pub rows: Range<usize>,
    /// The position of each row.
    pub positions: &'a [u32],
    pub heads: &'a Heads,
    pub blocks: &'a [u32],
}

impl Cpu {
    /// Adds the attention that `readers` pay to the context of `into` in one layer.
    pub fn add_received(&mut self, rows: &Rows, readers: &Readers<'_>, kv: &KvCache, layer: usize, into: &Received) {
        let (isa, kv_heads) = (self.isa, kv.shape().heads);
        let count = if into.context() == 0 { 0 } else { readers.rows.len() * readers.heads.sharing(kv.shape()) };
        self.pool.run(kv_heads * count.div_ceil(TILE_ROWS), &|task| {
            let (head, first) = (task % kv_heads, task / kv_heads * TILE_ROWS);
            isa.run(Task { rows, readers, kv, layer, head, queries: first..count.min(first + TILE_ROWS), into });
        });
    }
}

/// A tile of the queries that read one KV head.
struct Task<'a> {
    rows: &'a Rows,
    readers: &'a Readers<'a>,
    kv: &'a KvCache,
    layer: usize,
    head: usize,
    queries: Range<usize>,
    into: &'a Received,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (context, padded) = (self.into.context(), self.into.context().next_multiple_of(PANEL));
        let mut sums = vec![0; padded];
        let Readers { positions, heads, .. } = self.readers;
        let mut scores = match self.kv.shape().element {
            KvElement::Bf16 => self.scores::<S, bf16>(s, padded),
            KvElement::F16 => self.scores::<S, f16>(s, padded),
            KvElement::Int8 => self.scores::<S, i8>(s, padded),
        };
        for (query, scores) in self.queries.clone().zip(scores.chunks_mut(padded)) {
            let horizon = heads.horizon(positions[query / heads.sharing(self.kv.shape())] as usize);
            scores[..horizon.min(context)].fill(f32::NEG_INFINITY);
            scores[context..].fill(f32::NEG_INFINITY);
            let (maximum, mut total) = (s.splat(maximum(s, scores)), s.splat(0.0));
            for scores in scores.as_chunks_mut::<LANES>().0 {
                let weights = s.exp2(s.sub(s.load(scores), maximum), EXP2_FINE);
                total = s.add(total, weights);
                s.store(scores, weights);
            }
            let scale = ONE / s.sum(total).max(1.0);
            for (sum, weight) in sums.iter_mut().zip(scores) {
                *sum += (*weight * scale + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
            }
        }
        sums[..context].iter().enumerate().for_each(|(token, &sum)| self.into.add(token, sum));
    }
}

impl Task<'_> {
    /// A row of `padded` scores for each query.
    #[inline(always)]
    fn scores<S: Simd, E: Element>(&self, s: S, padded: usize) -> Vec<f32> {
        let (shape, Readers { rows, positions, heads, blocks }) = (self.kv.shape(), self.readers);
        let (sharing, mut operands) = (heads.sharing(shape), [0_f32; TILE_ROWS * MAX_HEAD_DIM]);
        let tile = operands.as_mut_ptr().cast();
        for (slot, query) in self.queries.clone().enumerate() {
            let column = (self.head * sharing + query % sharing) * shape.head_dim;
            // SAFETY: the tile has room for the widest head.
            unsafe {
                put_query(
                    s,
                    &self.rows.row(rows.start + query / sharing)[column..][..shape.head_dim],
                    heads.scale(),
                    tile,
                    slot,
                )
            };
        }
        let mut scores = vec![0.0; self.queries.len() * padded];
        // Blocks behind the first query's window may be another sequence's by now.
        let (last, horizon) =
            (self.into.context() - 1, heads.horizon(positions[self.queries.start / sharing] as usize));
        for first in (horizon / PANEL * PANEL..padded).step_by(PANEL).filter(|_| horizon <= last) {
            let slot = |position: usize| Slot::of(blocks, shape.block_size, position.clamp(horizon, last));
            let pages =
                [first, first + PAGE_TOKENS].map(|position| self.kv.page(self.layer, self.head, slot(position)));
            let (keys, out) = (Keys::<E> { pages, width: shape.padded_dim() }, scores[first..].as_mut_ptr());
            // SAFETY: the tile has a row for each query, and so has `scores`.
            unsafe { keys.score(s, tile, self.queries.len(), out, padded) };
        }
        scores
    }
}
