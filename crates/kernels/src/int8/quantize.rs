//! From floats to blocks of bytes, and back.

use half::bf16;

use super::{BLOCK, LeftBlock, RightBlock};
use crate::buffer::Shared;
use crate::rows::Operands;
use crate::simd::{BYTE_BIAS, Kernel, LANES, Operand, Simd};
use crate::tile::{PANEL, TILE_ROWS};
use crate::{Isa, Pool};

/// [`BYTE_BIAS`] on each byte of a word.
const BIAS_BITS: u32 = 0x8080_8080;

/// The left side of a product, as `[tile][block]`. It grows to the largest that it has held.
#[derive(Default)]
pub(crate) struct Bytes {
    blocks: Vec<LeftBlock>,
    per_tile: usize,
}

impl Bytes {
    pub(crate) fn fill(&mut self, isa: Isa, pool: &mut Pool, input: &Operands) {
        let tiles = input.end().div_ceil(TILE_ROWS);
        self.per_tile = input.columns.div_ceil(BLOCK);
        self.blocks.resize(self.blocks.len().max(tiles * self.per_tile), bytemuck::Zeroable::zeroed());
        let (shared, per_tile) = (Shared::of(&mut self.blocks), self.per_tile);
        pool.run(tiles, &|tile| {
            // SAFETY: the tile is among the blocks, and no other task has it.
            let into = unsafe { std::slice::from_raw_parts_mut(shared.at(tile * per_tile), per_tile) };
            isa.run(QuantizeTile { input, tile, into });
        });
    }

    pub(super) fn tile(&self, tile: usize) -> &[LeftBlock] {
        &self.blocks[tile * self.per_tile..][..self.per_tile]
    }
}

struct QuantizeTile<'a> {
    input: &'a Operands,
    tile: usize,
    into: &'a mut [LeftBlock],
}

impl Kernel for QuantizeTile<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (first, width) = (self.tile * TILE_ROWS, self.input.columns.next_multiple_of(PANEL));
        let rows = self.input.tile_rows(self.tile);
        for (index, into) in self.into.iter_mut().enumerate() {
            for row in 0..rows {
                let mut block = [s.splat(0.0); 4];
                for (part, vector) in block.iter_mut().enumerate() {
                    let column = index * BLOCK + part * LANES;
                    if column < width {
                        // SAFETY: this row and column are within the operands.
                        *vector = unsafe { s.load_operands(self.input.at(first + row, column)) };
                    }
                }
                let block = hadamard(s, block);
                let scale = step(s, block);
                let sum = round(s, block, scale, &mut into.words[row]);
                // Turning both sides multiplied their product by the size of a block.
                (into.scales[row], into.excess[row]) = (scale / BLOCK as f32, -BYTE_BIAS * sum);
            }
        }
    }
}

/// Quantizes a panel's rows of weights, given one after another.
pub(crate) struct PackPanel<'a> {
    pub(crate) source: &'a [bf16],
    pub(crate) columns: usize,
    pub(crate) into: &'a mut [RightBlock],
}

impl Kernel for PackPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (row, source) in self.source.chunks(self.columns).enumerate() {
            for (source, into) in source.chunks(BLOCK).zip(&mut *self.into) {
                let mut floats = [[0.0; LANES]; 4];
                floats.as_flattened_mut().iter_mut().zip(source).for_each(|(float, weight)| *float = weight.widen());
                let block =
                    hadamard(s, [s.load(&floats[0]), s.load(&floats[1]), s.load(&floats[2]), s.load(&floats[3])]);
                // Rounded up to bf16, so that no byte overflows.
                let (scale, mut words) = (step(s, block).to_bits().div_ceil(1 << 16), [0; LANES]);
                round(s, block, f32::from_bits(scale << 16), &mut words);
                into.words.iter_mut().zip(words).for_each(|(into, word)| into[row] = word ^ BIAS_BITS);
                into.scales[row % LANES] |= scale << (row / LANES * 16);
            }
        }
    }
}

/// The reverse of [`PackPanel`], for one row.
pub(crate) struct ReadRow<'a> {
    pub(crate) panel: &'a [RightBlock],
    pub(crate) row: usize,
    pub(crate) into: &'a mut [f32],
}

impl Kernel for ReadRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        for (into, stored) in self.into.chunks_mut(BLOCK).zip(self.panel) {
            let scale = f32::from_bits(stored.scales[self.row % LANES] >> (self.row / LANES * 16) << 16) / BLOCK as f32;
            let (mut floats, mut block) = ([[0.0; LANES]; 4], [s.splat(0.0); 4]);
            for (part, vector) in block.iter_mut().enumerate() {
                let bytes = stored.words.map(|words| ((words[self.row] ^ BIAS_BITS) >> (8 * part)) as i8);
                *vector = s.mul(s.load(&bytes.map(f32::from)), s.splat(scale));
            }
            for (floats, vector) in floats.iter_mut().zip(hadamard(s, block)) {
                s.store(floats, vector);
            }
            into.copy_from_slice(&floats.as_flattened()[..into.len()]);
        }
    }
}

/// The product with the Hadamard matrix of ±1. Doing it twice multiplies by [`BLOCK`].
#[inline(always)]
fn hadamard<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> [S::Vector; 4] {
    let [a, b, c, d] = [s.add(a, b), s.sub(a, b), s.add(c, d), s.sub(c, d)];
    let mut block = [s.add(a, c), s.add(b, d), s.sub(a, c), s.sub(b, d)];
    for vector in &mut block {
        *vector =
            butterflies::<S, 8>(s, butterflies::<S, 4>(s, butterflies::<S, 2>(s, butterflies::<S, 1>(s, *vector))));
    }
    block
}

/// Replaces each two lanes that are `DISTANCE` apart by their sum and their difference.
#[inline(always)]
fn butterflies<S: Simd, const DISTANCE: usize>(s: S, a: S::Vector) -> S::Vector {
    let signs = const {
        let (mut signs, mut lane) = ([1.0; LANES], 0);
        while lane < LANES {
            signs[lane] = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
            lane += 1;
        }
        signs
    };
    s.mul_add(a, s.load(&signs), s.swap::<DISTANCE>(a))
}

/// The least scale at which every value fits a byte. Never zero.
#[inline(always)]
fn step<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> f32 {
    let (most, least) = (s.max(s.max(a, b), s.max(c, d)), s.min(s.min(a, b), s.min(c, d)));
    (s.largest(s.max(most, s.sub(s.splat(0.0), least))) * (1.0 / 127.0)).max(1e-18)
}

/// Writes the nearest multiples of `scale` as signed bytes, and returns their sum.
#[inline(always)]
fn round<S: Simd>(s: S, block: [S::Vector; 4], scale: f32, words: &mut [u32; LANES]) -> i32 {
    /// Adding it leaves a small number's nearest integer in the low bits.
    const SHIFTER: f32 = (3 << 22) as f32;
    let (mut shifted, mut sum) = ([[0.0; LANES]; 4], s.splat(0.0));
    for (shifted, vector) in shifted.iter_mut().zip(block) {
        let vector = s.mul_add(vector, s.splat(scale.recip()), s.splat(SHIFTER));
        s.store(shifted, vector);
        sum = s.add(sum, s.sub(vector, s.splat(SHIFTER)));
    }
    for (lane, word) in words.iter_mut().enumerate() {
        let byte = |part: usize| (shifted[part][lane].to_bits() & 0xff) << (8 * part);
        *word = byte(0) | byte(1) | byte(2) | byte(3);
    }
    s.sum(sum) as i32
}
