//! From floats to kvloom's own quantized forms.
//!
//! A lane is a row here, and nothing is fused or summed across lanes, so every instruction set gives the same bytes.

use half::bf16;

use super::quant::blocks;
use super::{INT4_LEVELS, Quant, ROTATION};
use crate::bytes::Step;
use crate::simd::{Kernel, LANES, Operand, ROUNDER, Simd};

/// Keeps a group of zeros from being divided by zero.
const TINY: f32 = 1e-30;

type Group = [[f32; LANES]; ROTATION];

/// Quantizes `rows`, given one after another, into strip `strip` of a panel.
pub(crate) struct Convert<'a> {
    pub(crate) quants: [Quant; 2],
    pub(crate) strip: usize,
    pub(crate) rows: &'a [bf16],
    pub(crate) columns: usize,
    pub(crate) panel: &'a mut [u8],
}

impl Kernel for Convert<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let quant = self.quants[self.strip];
        for block in blocks(self.quants, self.columns) {
            let (words, fields) =
                quant.split_mut(&mut self.panel[block.strips[self.strip].clone()], block.columns.len());
            let units = words.chunks_exact_mut(quant.unit().words).zip(fields);
            for (first, (words, field)) in block.columns.step_by(ROTATION).zip(units) {
                let mut group = [[0.0; LANES]; ROTATION];
                for (lane, row) in (0..LANES).zip(self.rows.chunks_exact(self.columns)) {
                    group.iter_mut().zip(&row[first..]).for_each(|(column, weight)| column[lane] = weight.widen());
                }
                turn(s, &mut group);
                let (levels, mut scales) = (Levels::of(quant), [0.0; LANES]);
                s.store(&mut scales, levels.best_scale(s, &group));
                for (field, scale) in field.iter_mut().zip(&mut scales) {
                    *field = ((scale.to_bits() + 0x8000) >> 16) as u16;
                    let stored = bf16::from_bits(*field).widen();
                    *scale = if stored.abs() > TINY { stored.recip() } else { 0.0 };
                }
                for column in &mut group {
                    s.store(column, s.add(levels.code(s, s.mul(s.load(column), s.load(&scales))), s.splat(ROUNDER)));
                }
                pack(quant, &group, words);
            }
        }
    }
}

/// The product of each lane with the Hadamard matrix of ±1.
#[inline(always)]
fn turn<S: Simd>(s: S, group: &mut Group) {
    for distance in [16, 32, 1, 2, 4, 8] {
        for pairs in group.chunks_exact_mut(2 * distance) {
            let (lows, highs) = pairs.split_at_mut(distance);
            for (low, high) in lows.iter_mut().zip(highs) {
                let (a, b) = (s.load(low), s.load(high));
                s.store(low, s.add(a, b));
                s.store(high, s.sub(a, b));
            }
        }
    }
}

/// The values that codes stand for.
#[derive(Clone, Copy)]
struct Levels {
    least: f32,
    most: f32,
    /// Whether they are all the integers between those, or [`INT4_LEVELS`].
    even: bool,
    /// Where the value of the largest size may land, as multiples of `least`.
    landings: &'static [f32],
}

impl Levels {
    #[inline(always)]
    fn of(quant: Quant) -> Self {
        let even = |least: f32, landings| Self { least, most: -least - 1.0, even: true, landings };
        match quant {
            Quant::Int4 => Self {
                least: INT4_LEVELS[0].into(),
                most: INT4_LEVELS[15].into(),
                even: false,
                landings: &[
                    0.75, 0.8, 0.85, 0.89, 0.93, 0.97, 1.01, 1.05, 1.1, 1.15, -0.75, -0.79, -0.83, -0.87, -0.92,
                ],
            },
            Quant::Int5 => even(-16.0, &[0.95, 0.97, 0.99, 1.01, 1.03, 1.05, 1.075, 1.1]),
            Quant::Int6 => even(-32.0, &[0.97, 0.985, 1.0, 1.015, 1.03]),
            _ => even(-128.0, &[127.0 / 128.0]),
        }
    }

    #[inline(always)]
    fn nearest<S: Simd>(self, s: S, x: S::Vector) -> S::Vector {
        if !self.even {
            return climb(s, x, &INT4_LEVELS);
        }
        let within = s.max(s.min(x, s.splat(self.most)), s.splat(self.least));
        s.sub(s.add(within, s.splat(ROUNDER)), s.splat(ROUNDER))
    }

    /// The place of the nearest among them.
    #[inline(always)]
    fn code<S: Simd>(self, s: S, x: S::Vector) -> S::Vector {
        if self.even {
            s.sub(self.nearest(s, x), s.splat(self.least))
        } else {
            climb(s, x, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])
        }
    }

    /// For each lane, the scale that leaves the least squared error among those that it tries. It may be negative.
    #[inline(always)]
    fn best_scale<S: Simd>(self, s: S, group: &Group) -> S::Vector {
        let (zero, mut most, mut least) = (s.splat(0.0), s.splat(TINY), s.splat(0.0));
        for column in group {
            (most, least) = (s.max(s.load(column), most), s.min(s.load(column), least));
        }
        let extreme = s.select_above(s.add(most, least), zero, most, least);
        let (mut best, mut best_fit) = (zero, zero);
        for &landing in self.landings {
            let (inverse, mut product, mut squares) =
                (s.div(s.splat(landing * self.least), extreme), zero, s.splat(TINY));
            for column in group {
                let level = self.nearest(s, s.mul(s.load(column), inverse));
                (product, squares) =
                    (s.add(product, s.mul(level, s.load(column))), s.add(squares, s.mul(level, level)));
            }
            // The part of the group's squared length that these levels account for.
            let scale = s.div(product, squares);
            let fit = s.mul(scale, product);
            (best, best_fit) = (s.select_above(fit, best_fit, scale, best), s.max(fit, best_fit));
        }
        best
    }
}

/// The entry of `results` at the place of the nearest of [`INT4_LEVELS`].
#[inline(always)]
fn climb<S: Simd>(s: S, x: S::Vector, results: &[i8; 16]) -> S::Vector {
    let mut result = s.splat(results[0].into());
    for place in 1..results.len() {
        let edge = f32::from(INT4_LEVELS[place - 1] + INT4_LEVELS[place]) / 2.0;
        result = s.select_above(x, s.splat(edge), s.splat(results[place].into()), result);
    }
    result
}

/// Writes a unit's words. Each code is in the low bits of its float.
#[inline(always)]
fn pack(quant: Quant, codes: &Group, words: &mut [Step]) {
    words.fill([0; LANES]);
    let mut put = |word: usize, to: usize, columns: &[[f32; LANES]; 4], from: usize, count: usize| {
        for (byte, column) in columns.iter().enumerate() {
            for (word, code) in words[word].iter_mut().zip(column) {
                *word |= (code.to_bits() >> from & ((1 << count) - 1)) << (8 * byte + to);
            }
        }
    };
    for (step, columns) in codes.as_chunks().0.iter().enumerate() {
        match quant {
            Quant::Int8 => put(step, 0, columns, 0, 8),
            _ => put(step % 8, 4 * (step / 8), columns, 0, 4),
        }
        match quant {
            Quant::Int5 => put(8 + step / 8, step % 8, columns, 4, 1),
            Quant::Int6 => put(8 + step / 4, 2 * (step % 4), columns, 4, 2),
            _ => {}
        }
    }
}
