//! Fused causal attention over paged KV.
//!
//! The context is cut into windows at fixed absolute positions. For each query, a window yields its own maximum,
//! weight sum and weighted values, and these are merged in order. Tokens past a query's position get a weight of
//! exactly zero, so its result is the same whichever queries share its tile and however far their contexts reach.
//! The same holds for the tokens behind a sliding window.
//! Sequences with a common prefix can therefore share a tile, which reads that prefix once for all of them.

mod plan;
mod window;

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use half::{bf16, f16};

use self::plan::{Crew, Member};
use self::window::{Partial, Tile, Window};
use crate::Cpu;
use crate::activation::times_sigmoid;
use crate::heads::Heads;
use crate::kv::{KvCache, KvElement};
use crate::pages::put_query;
use crate::rows::{OperandWriter, Operands, Rows};
use crate::simd::{Kernel, LANES, Simd};
use crate::tile::{Element, TILE_ROWS};

/// Tokens in a window. Changing it changes the last bits of every result.
const WINDOW: usize = 256;
/// Tiles of queries that use a window's KV while it is in the nearest caches.
const TASK_TILES: usize = 4;
const TASK_QUERIES: usize = TASK_TILES * TILE_ROWS;

/// Consecutive rows of a batch that belong to one sequence.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// Each row's position, ascending. A row attends to every position in its window, up to its own.
    pub positions: &'a [u32],
    /// The blocks that hold the sequence's KV. Those behind the first row's window are not read.
    pub blocks: &'a [u32],
}

impl Cpu {
    /// Each row of `rows` starts with rotated query heads. Makes `out` their attention over `layer` of `kv`.
    pub fn attention(
        &mut self,
        rows: &Rows,
        heads: &Heads,
        batch: &[Queries<'_>],
        kv: &KvCache,
        layer: usize,
        out: &mut Operands,
    ) {
        let shape = kv.shape();
        let sharing = heads.sharing(shape);
        let out =
            out.rewrite(batch.iter().map(|sequence| sequence.positions.len()).sum(), heads.count * shape.head_dim);
        let (isa, crews) = (self.isa, plan::crews(batch, heads, shape, self.pool.threads()));
        self.pool.run(shape.heads * crews.len(), &|task| {
            let (head, crew) = (Head { kv, layer, head: task / crews.len() }, &crews[task % crews.len()]);
            let task = Task { rows, heads, head, sharing, crew, out };
            match shape.element {
                KvElement::Bf16 => isa.run(Attend::<bf16>(task, PhantomData)),
                KvElement::F16 => isa.run(Attend::<f16>(task, PhantomData)),
                KvElement::Int8 => isa.run(Attend::<i8>(task, PhantomData)),
            }
        });
    }
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
struct Head<'a> {
    kv: &'a KvCache,
    layer: usize,
    head: usize,
}

/// The queries of a crew that read one KV head.
struct Task<'a> {
    rows: &'a Rows,
    heads: &'a Heads,
    head: Head<'a>,
    /// Query heads for each KV head.
    sharing: usize,
    crew: &'a Crew<'a>,
    out: OperandWriter,
}

/// A task whose KV is made of `E`.
struct Attend<'a, E>(Task<'a>, PhantomData<E>);

impl<E: Element> Kernel for Attend<'_, E> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.0.attend::<S, E>(s);
    }
}

impl Task<'_> {
    #[inline(always)]
    fn attend<S: Simd, E: Element>(&self, s: S) {
        let mut memory = MaybeUninit::<([Tile; TASK_TILES], Partial)>::uninit();
        // SAFETY: every field is itself `MaybeUninit`.
        let (tiles, partial) = unsafe { memory.assume_init_mut() };
        let (mut positions, mut maxima) = ([0; TASK_QUERIES], [[f32::NEG_INFINITY; LANES]; TASK_TILES]);
        for (slot, (member, query)) in self.crew.queries().enumerate() {
            positions[slot] = member.sequence.positions[query / self.sharing] as usize;
            let (tile, slot) = (slot / TILE_ROWS, slot % TILE_ROWS);
            maxima[tile][slot] = self.begin(s, self.place(member, query), &mut tiles[tile], slot);
        }
        for (blocks, slots, tokens) in self.crew.stretches(self.sharing, self.heads) {
            for start in (tokens.start / WINDOW * WINDOW..tokens.end).step_by(WINDOW) {
                let window = Window::<E>::new(self.head, self.heads, blocks, tokens.start.max(start)..tokens.end);
                for tile in slots.start / TILE_ROWS..slots.end.div_ceil(TILE_ROWS) {
                    let slots = slots.start.max(tile * TILE_ROWS)..slots.end.min((tile + 1) * TILE_ROWS);
                    let sums = (&mut tiles[tile], &mut maxima[tile]);
                    // SAFETY: `begin` filled these slots, and a stretch ends with a window or at its last query.
                    unsafe { window.add(s, sums, slots.start % TILE_ROWS, &positions[slots], partial) };
                }
            }
        }
        for (slot, (member, query)) in self.crew.queries().enumerate() {
            // SAFETY: `begin` filled this slot.
            unsafe { self.finish(s, self.place(member, query), &tiles[slot / TILE_ROWS], slot % TILE_ROWS) };
        }
    }

    /// A query's row in the batch, and its first column there.
    #[inline(always)]
    fn place(&self, member: &Member<'_>, query: usize) -> (usize, usize) {
        let head = self.head.head * self.sharing + query % self.sharing;
        (member.first_row + query / self.sharing, head * self.head.kv.shape().head_dim)
    }

    /// Puts a query in a tile's `slot`, with nothing added up but its sink. Returns its largest score so far.
    #[inline(always)]
    fn begin<S: Simd>(&self, s: S, (row, column): (usize, usize), tile: &mut Tile, slot: usize) -> f32 {
        let (dim, width) = (self.head.kv.shape().head_dim, self.head.kv.shape().padded_dim());
        let query = &self.rows.row(row)[column..][..dim];
        // SAFETY: a tile has room for the widest head.
        unsafe { put_query(s, query, self.heads.scale(), tile.operands.as_mut_ptr().cast(), slot) };
        for index in 0..width / LANES {
            tile.values[slot * width / LANES + index].write([0.0; LANES]);
        }
        let weights = tile.weights[slot].write([0.0; LANES]);
        let Some(sinks) = &self.heads.sinks else { return f32::NEG_INFINITY };
        weights[0] = 1.0;
        sinks[column / dim] * LOG2_E
    }

    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, (row, column): (usize, usize), tile: &Tile, slot: usize) {
        let (dim, width) = (self.head.kv.shape().head_dim, self.head.kv.shape().padded_dim());
        let first_gate = self.rows.columns() - self.heads.count * dim;
        let gates = self.heads.gated.then(|| self.rows.row(row)[first_gate + column..].as_chunks().0);
        // SAFETY: the slot is filled; `attention` checked the output's shape, and this task alone has this query.
        unsafe {
            let scale = s.splat(s.sum(s.load(tile.weights[slot].assume_init_ref())).recip());
            for (index, values) in tile.values[slot * width / LANES..][..dim / LANES].iter().enumerate() {
                let mut mean = s.mul(s.load(values.assume_init_ref()), scale);
                if let Some(gates) = gates {
                    mean = times_sigmoid(s, mean, s.load(&gates[index]));
                }
                s.store_operands(self.out.at(row, column + index * LANES), mean);
            }
        }
    }
}
