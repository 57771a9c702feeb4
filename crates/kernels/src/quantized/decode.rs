//! What the bits of each [`Quant`] mean: codes of a byte each, and their scales and offsets as floats.

use std::marker::PhantomData;

use super::quant::{Field, Unit};
use super::{Grid, INT4_LEVELS, Quant, repeated};
use crate::bytes::{Bytes, Floats, Step};
use crate::simd::{LANES, Simd};

const INT4_CODES: [u8; 16] = biased(INT4_LEVELS, Grid::Rotated6);
const IQ4_CODES: [u8; 16] =
    biased([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], Grid::Plain8);
const FP4_CODES: [u8; 16] = biased([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], Grid::Plain5);

const fn biased(levels: [i8; 16], grid: Grid) -> [u8; 16] {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < codes.len() {
        codes[index] = grid.bias().wrapping_add_signed(levels[index]);
        index += 1;
    }
    codes
}

/// Each [`Quant`] as a constant that a type can take. Code that is generic over one holds only that quant's case, with the
/// places of its bits as constants. Left to the optimiser, every copy would hold all the cases first, and take minutes to build.
pub(super) trait Known {
    const QUANT: Quant;
}

macro_rules! known {
    ($($name:ident)*) => {
        pub(super) mod known {
            $(
                pub(crate) struct $name;

                impl super::Known for $name {
                    const QUANT: super::Quant = super::Quant::$name;
                }
            )*
        }

        /// Runs `$body` with `$alias` as the [`Known`] type of `$quant`.
        macro_rules! with_quant {
            ($quant:expr, $alias:ident => $body:expr) => {
                match $quant {$(
                    Quant::$name => {
                        type $alias = super::decode::known::$name;
                        $body
                    }
                )*}
            };
        }
        pub(super) use with_quant;
    };
}
known!(Int4 Int5 Int6 Int8 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4K Q5K Q6K Iq4Nl Iq4Xs Mxfp4);

/// A `match` on `Q::QUANT` that is settled before code is generated.
macro_rules! by_quant {
    ($($pattern:pat => $body:expr),*; else => $last:expr) => {
        $(if const { matches!(Q::QUANT, $pattern) } { $body } else)* { $last }
    };
}

/// A loop that is written out, so that every shift and index in it is a constant.
macro_rules! each {
    ($index:ident < 4 => $body:expr) => { each!($index => $body, 0 1 2 3) };
    ($index:ident < 8 => $body:expr) => { each!($index => $body, 0 1 2 3 4 5 6 7) };
    ($index:ident < 16 => $body:expr) => { each!($index => $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15) };
    ($index:ident => $body:expr, $($value:literal)*) => {{
        $(let $index: usize = $value; $body;)*
    }};
}

pub(super) use each;

/// The steps in a *part* of a unit, which is as much as is written out. A unit has half a part, one, or four.
pub(super) const PART_STEPS: usize = 16;

/// One unit of a strip.
pub(super) struct Decoder<'a, B, Q> {
    b: B,
    words: &'a [Step],
    fields: &'a [Field],
    quant: PhantomData<Q>,
}

impl<'a, B: Bytes, Q: Known> Decoder<'a, B, Q> {
    pub(super) const UNIT: Unit = Q::QUANT.unit();
    pub(super) const GROUPS: usize = Q::QUANT.grid().groups(Self::UNIT.columns);
    pub(super) const STEPS: usize = Self::UNIT.columns / 4;
    pub(super) const PARTS: usize = Self::STEPS.div_ceil(PART_STEPS);

    /// For unit `index` of a block, as [`Quant::split`] gives it.
    #[inline(always)]
    pub(super) fn new(b: B, (words, fields): (&'a [Step], &'a [Field]), index: usize) -> Self {
        Self {
            b,
            words: &words[index * Self::UNIT.words..][..Self::UNIT.words],
            fields: &fields[index * Self::UNIT.fields..][..Self::UNIT.fields],
            quant: PhantomData,
        }
    }

    /// Step `step` of part `part`.
    #[inline(always)]
    pub(super) fn codes(&self, part: usize, step: usize) -> B::Words {
        let b = self.b;
        by_quant! {
            Quant::Int4 => b.look_up(&INT4_CODES, self.nibbles(0, 8, step)),
            Quant::Int5 => {
                let codes = b.or(self.nibbles(0, 8, step), self.bits(8 + step / 8, step % 8, 1, 4));
                b.add(codes, b.splat(repeated(16)))
            },
            Quant::Int6 => b.or(self.nibbles(0, 8, step), self.bits(8 + step / 4, 2 * (step % 4), 2, 4)),
            Quant::Q4_0 => b.add(self.nibbles(0, 4, step), b.splat(repeated(8))),
            Quant::Q4_1 => self.nibbles(0, 4, step),
            Quant::Q5_0 | Quant::Q5_1 => b.or(self.nibbles(1, 4, step), self.fifth_bits(step)),
            Quant::Iq4Nl => b.look_up(&IQ4_CODES, self.nibbles(0, 4, step)),
            Quant::Mxfp4 => b.look_up(&FP4_CODES, self.nibbles(0, 4, step)),
            Quant::Q4K => self.nibbles(3 + 8 * part, 8, step),
            Quant::Q5K => {
                b.or(self.nibbles(11 + 8 * part, 8, step), self.bits(3 + step % 8, 2 * part + step / 8, 1, 4))
            },
            Quant::Q6K => {
                let (half, nibble) = (part / 2, 4 * (part % 2));
                let high = self.bits(32 + 8 * half + step % 8, nibble + 2 * (step / 8), 2, 4);
                b.or(self.bits(16 * half + step, nibble, 4, 0), high)
            },
            Quant::Iq4Xs => b.look_up(&IQ4_CODES, self.nibbles(1 + 8 * part + 4 * (step / 8), 4, step % 8));
            else => b.load(&self.words[step])
        }
    }

    /// Fills in a scale for each group of the unit, and an offset if it has them.
    #[inline(always)]
    pub(super) fn scales(&self, scales: &mut [[f32; LANES]], offsets: &mut [[f32; LANES]]) {
        let (b, s, quant) = (self.b, self.b.simd(), Q::QUANT);
        let scale = if quant.is_rotated() || quant == Quant::Mxfp4 { self.bf16(0) } else { self.f16(0) };
        by_quant! {
            Quant::Q4K | Quant::Q5K => {
                // The first three words hold two factors of six bits for each group.
                let factors = [self.bits(0, 0, 6, 0), b.or(self.bits(2, 0, 4, 0), self.bits(0, 6, 2, 4))];
                let minima = [self.bits(1, 0, 6, 0), b.or(self.bits(2, 4, 4, 0), self.bits(1, 6, 2, 4))];
                let minimum = s.sub(s.splat(0.0), self.f16(1));
                each!(group < 8 => {
                    let scale = s.mul(b.to_floats(self.field(factors[group / 4], 8 * (group % 4), 8)), scale);
                    let least = s.mul(b.to_floats(self.field(minima[group / 4], 8 * (group % 4), 8)), minimum);
                    s.store(&mut scales[group], scale);
                    s.store(&mut offsets[group], self.offset(scale, least))
                });
            },
            Quant::Q6K => {
                // A signed byte at the top of a word is 2²⁴ times itself.
                let scale = s.mul(scale, s.splat(1.0 / (1 << 24) as f32));
                each!(group < 16 => {
                    let top = b.shift_left(b.load(&self.words[48 + group / 4]), 24 - 8 * (group as u32 % 4));
                    s.store(&mut scales[group], s.mul(b.to_floats(b.and(top, b.splat(0xff << 24))), scale))
                });
            },
            Quant::Iq4Xs => {
                let (low, high) = (b.load(&self.words[0]), b.load(&self.fields[1].map(u32::from)));
                each!(part < 8 => {
                    let factor = b.or(self.field(low, 4 * part, 4), b.shift_left(self.field(high, 2 * part, 2), 4));
                    let scale = s.mul(s.sub(b.to_floats(factor), s.splat(32.0)), scale);
                    s.store(&mut scales[2 * part], scale);
                    s.store(&mut scales[2 * part + 1], scale)
                });
            };
            else => {
                for group in &mut scales[..Self::GROUPS] {
                    s.store(group, scale);
                }
                if quant.has_offsets() {
                    s.store(&mut offsets[0], self.offset(scale, self.f16(1)));
                }
            }
        }
    }

    /// That of a group in which a code of 0 stands for `least`.
    #[inline(always)]
    fn offset(&self, scale: Floats<B>, least: Floats<B>) -> Floats<B> {
        let s = self.b.simd();
        s.mul_add(scale, s.splat(Grid::Plain5.bias().into()), least)
    }

    /// In each byte of a word, the `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(&self, word: usize, from: usize, count: usize, to: usize) -> B::Words {
        let b = self.b;
        let moved = b.shift_left(b.shift_right(b.load(&self.words[word]), from as u32), to as u32);
        b.and(moved, b.splat(repeated(((1 << count) - 1) << to)))
    }

    /// The `count` words from `first` on have a step each in their low nibbles, and then one each in their high ones.
    #[inline(always)]
    fn nibbles(&self, first: usize, count: usize, step: usize) -> B::Words {
        self.bits(first + step % count, 4 * (step / count), 4, 0)
    }

    /// The first word has a bit for each of 32 columns. This moves a step's four to bit 4 of their bytes.
    #[inline(always)]
    fn fifth_bits(&self, step: usize) -> B::Words {
        let b = self.b;
        let four = b.shift_left(self.field(b.load(&self.words[0]), 4 * step, 4), 4);
        let twice = b.or(four, b.shift_left(four, 7));
        b.and(b.or(twice, b.shift_left(twice, 14)), b.splat(repeated(16)))
    }

    /// The `count` bits of each word from bit `from` on.
    #[inline(always)]
    fn field(&self, words: B::Words, from: usize, count: usize) -> B::Words {
        self.b.and(self.b.shift_right(words, from as u32), self.b.splat((1 << count) - 1))
    }

    #[inline(always)]
    fn f16(&self, field: usize) -> Floats<B> {
        self.b.simd().load_f16(bytemuck::cast_ref(&self.fields[field]))
    }

    #[inline(always)]
    fn bf16(&self, field: usize) -> Floats<B> {
        let mut floats = [0.0; LANES];
        for (float, &bits) in floats.iter_mut().zip(&self.fields[field]) {
            *float = f32::from_bits(u32::from(bits) << 16);
        }
        self.b.simd().load(&floats)
    }
}
