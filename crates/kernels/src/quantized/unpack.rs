//! From one block of a stored strip to codes of a byte each, with their scales and offsets as floats.

use super::quant::{Field, blocks};
use super::{BLOCK, Grid, INT4_LEVELS, Quant, ROTATION, repeated};
use crate::Isa;
use crate::bytes::{ByteKernel, Bytes, Floats, Step};
use crate::hadamard::turn_head;
use crate::simd::{Kernel, LANES, Simd};

const MOST_GROUPS: usize = BLOCK / Grid::Plain8.group();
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

/// Room for one block of one strip.
#[repr(C, align(64))]
pub(super) struct Unpacked {
    codes: [Step; BLOCK / 4],
    scales: [[f32; LANES]; MOST_GROUPS],
    offsets: [[f32; LANES]; MOST_GROUPS],
}

impl Unpacked {
    pub(super) const EMPTY: Self = Self {
        codes: [[0; LANES]; BLOCK / 4],
        scales: [[0.0; LANES]; MOST_GROUPS],
        offsets: [[0.0; LANES]; MOST_GROUPS],
    };
}

/// One block of one strip, on a grid.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub(super) codes: &'a [Step],
    /// For each group.
    pub(super) scales: &'a [[f32; LANES]; MOST_GROUPS],
    pub(super) offsets: Option<&'a [[f32; LANES]; MOST_GROUPS]>,
}

pub(super) struct Unpack<'a> {
    pub(super) quant: Quant,
    pub(super) grid: Grid,
    pub(super) stored: &'a [u8],
    pub(super) columns: usize,
    pub(super) into: &'a mut Unpacked,
}

impl<'a> ByteKernel for Unpack<'a> {
    type Output = Strip<'a>;

    #[inline(always)]
    fn run<B: Bytes>(self, b: B) -> Strip<'a> {
        let Self { quant, grid, stored, columns, into } = self;
        macro_rules! for_each_unit {
            ($($name:ident)*) => {
                // An arm for each, so that the places of its bits are constants in it.
                match quant {$(
                    Quant::$name => {
                        const QUANT: Quant = Quant::$name;
                        let (unit, (words, fields)) = (QUANT.unit(), QUANT.split(stored, columns));
                        let groups = unit.columns / QUANT.grid().group();
                        for index in 0..columns.div_ceil(unit.columns) {
                            Unit {
                                b,
                                words: &words[index * unit.words..][..unit.words],
                                fields: &fields[index * unit.fields..][..unit.fields],
                                codes: &mut into.codes[index * unit.columns / 4..][..unit.columns / 4],
                                scales: &mut into.scales[index * groups..][..groups],
                                offsets: &mut into.offsets[index * groups..][..groups],
                            }
                            .unpack(QUANT);
                        }
                        if matches!(QUANT, Quant::Int8 | Quant::Q8_0) {
                            return Strip { codes: words, scales: &into.scales, offsets: None };
                        }
                    }
                )*}
            };
        }
        for_each_unit!(Int4 Int5 Int6 Int8 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4K Q5K Q6K Iq4Nl Iq4Xs Mxfp4);
        if grid != quant.grid() {
            let rise = b.splat(repeated(grid.bias() - quant.grid().bias()));
            for codes in &mut into.codes {
                b.store(codes, b.add(b.load(codes), rise));
            }
            for group in (0..MOST_GROUPS).rev().filter(|_| grid.group() < quant.grid().group()) {
                (into.scales[group], into.offsets[group]) = (into.scales[group / 2], into.offsets[group / 2]);
            }
        }
        Strip { codes: &into.codes, scales: &into.scales, offsets: quant.has_offsets().then_some(&into.offsets) }
    }
}

/// One unit of a strip, and where it goes.
struct Unit<'a, B> {
    b: B,
    words: &'a [Step],
    fields: &'a [Field],
    codes: &'a mut [Step],
    scales: &'a mut [[f32; LANES]],
    offsets: &'a mut [[f32; LANES]],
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

impl<B: Bytes> Unit<'_, B> {
    #[inline(always)]
    fn unpack(mut self, quant: Quant) {
        let (b, s) = (self.b, self.b.simd());
        let scale = if quant.is_rotated() || quant == Quant::Mxfp4 { self.bf16(0) } else { self.f16(0) };
        match quant {
            Quant::Int4 => each!(step < 16 => self.put(step, b.look_up(&INT4_CODES, self.nibbles(0, 8, step)))),
            Quant::Int5 => each!(step < 16 => {
                let codes = b.or(self.nibbles(0, 8, step), self.bits(8 + step / 8, step % 8, 1, 4));
                self.put(step, b.add(codes, b.splat(repeated(16))))
            }),
            Quant::Int6 => each!(step < 16 => {
                self.put(step, b.or(self.nibbles(0, 8, step), self.bits(8 + step / 4, 2 * (step % 4), 2, 4)))
            }),
            Quant::Int8 | Quant::Q8_0 => {}
            Quant::Q4_0 => each!(step < 8 => self.put(step, b.add(self.nibbles(0, 4, step), b.splat(repeated(8))))),
            Quant::Q4_1 => each!(step < 8 => self.put(step, self.nibbles(0, 4, step))),
            Quant::Q5_0 | Quant::Q5_1 => {
                each!(step < 8 => self.put(step, b.or(self.nibbles(1, 4, step), self.fifth_bits(step))));
            }
            Quant::Iq4Nl => each!(step < 8 => self.put(step, b.look_up(&IQ4_CODES, self.nibbles(0, 4, step)))),
            Quant::Mxfp4 => each!(step < 8 => self.put(step, b.look_up(&FP4_CODES, self.nibbles(0, 4, step)))),
            Quant::Q4K => {
                for part in 0..4 {
                    each!(step < 16 => self.put(16 * part + step, self.nibbles(3 + 8 * part, 8, step)));
                }
                return self.scales_and_minima(scale);
            }
            Quant::Q5K => {
                each!(part < 4 => each!(step < 16 => {
                    let high = self.bits(3 + step % 8, 2 * part + step / 8, 1, 4);
                    self.put(16 * part + step, b.or(self.nibbles(11 + 8 * part, 8, step), high))
                }));
                return self.scales_and_minima(scale);
            }
            Quant::Q6K => {
                for half in 0..2 {
                    each!(part < 4 => each!(word < 8 => {
                        let (step, high) = (8 * part + word, self.bits(32 + 8 * half + word, 2 * part, 2, 4));
                        self.put(32 * half + step, b.or(self.nibbles(16 * half, 16, step), high))
                    }));
                }
                // A signed byte at the top of a word is 2²⁴ times itself.
                let scale = s.mul(scale, s.splat(1.0 / (1 << 24) as f32));
                return each!(group < 16 => {
                    let top = b.shift_left(b.load(&self.words[48 + group / 4]), 24 - 8 * (group as u32 % 4));
                    s.store(&mut self.scales[group], s.mul(b.to_floats(b.and(top, b.splat(0xff << 24))), scale))
                });
            }
            Quant::Iq4Xs => {
                let (low, high) = (b.load(&self.words[0]), b.load(&self.fields[1].map(u32::from)));
                return each!(part < 8 => {
                    each!(step < 8 => self.put(8 * part + step, b.look_up(&IQ4_CODES, self.nibbles(1 + 4 * part, 4, step))));
                    let factor = b.or(self.field(low, 4 * part, 4), b.shift_left(self.field(high, 2 * part, 2), 4));
                    let scale = s.mul(s.sub(b.to_floats(factor), s.splat(32.0)), scale);
                    s.store(&mut self.scales[2 * part], scale);
                    s.store(&mut self.scales[2 * part + 1], scale)
                });
            }
        }
        for group in &mut *self.scales {
            s.store(group, scale);
        }
        if quant.has_offsets() {
            self.put_offset(0, scale, self.f16(1));
        }
    }

    /// The six-bit factors of Q4_K's and Q5_K's eight groups, from their first three words.
    #[inline(always)]
    fn scales_and_minima(&mut self, scale: Floats<B>) {
        let (b, s) = (self.b, self.b.simd());
        let factors = [self.bits(0, 0, 6, 0), b.or(self.bits(2, 0, 4, 0), self.bits(0, 6, 2, 4))];
        let minima = [self.bits(1, 0, 6, 0), b.or(self.bits(2, 4, 4, 0), self.bits(1, 6, 2, 4))];
        let minimum = s.sub(s.splat(0.0), self.f16(1));
        each!(group < 8 => {
            let scale = s.mul(b.to_floats(self.field(factors[group / 4], 8 * (group % 4), 8)), scale);
            s.store(&mut self.scales[group], scale);
            self.put_offset(group, scale, s.mul(b.to_floats(self.field(minima[group / 4], 8 * (group % 4), 8)), minimum))
        });
    }

    #[inline(always)]
    fn put(&mut self, step: usize, codes: B::Words) {
        self.b.store(&mut self.codes[step], codes);
    }

    /// For a group in which a code of 0 stands for `least`.
    #[inline(always)]
    fn put_offset(&mut self, group: usize, scale: Floats<B>, least: Floats<B>) {
        let s = self.b.simd();
        s.store(&mut self.offsets[group], s.mul_add(scale, s.splat(Grid::Plain5.bias().into()), least));
    }

    /// In each byte of a word, the `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(&self, word: usize, from: usize, count: usize, to: usize) -> B::Words {
        let (b, word, distance) = (self.b, self.b.load(&self.words[word]), from.abs_diff(to) as u32);
        let moved = if from < to { b.shift_left(word, distance) } else { b.shift_right(word, distance) };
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

/// Widens one row of a panel.
pub(crate) fn read_row(isa: Isa, quants: [Quant; 2], panel: &[u8], row: usize, into: &mut [f32]) {
    let (quant, lane, mut unpacked) = (quants[row / LANES], row % LANES, Unpacked::EMPTY);
    let (grid, mut floats) = (quant.grid(), [0.0; BLOCK]);
    for block in blocks(quants, into.len()) {
        let (stored, columns) = (&panel[block.strips[row / LANES].clone()], block.columns.len());
        let strip = isa.run_on_bytes(Unpack { quant, grid, stored, columns, into: &mut unpacked });
        let floats = &mut floats[..columns.next_multiple_of(grid.group())];
        let groups = floats.chunks_mut(grid.group()).zip(strip.codes.chunks(grid.group() / 4));
        for (group, (floats, steps)) in groups.enumerate() {
            let (scale, offset) =
                (strip.scales[group][lane], strip.offsets.map_or(0.0, |offsets| offsets[group][lane]));
            for (floats, step) in floats.as_chunks_mut().0.iter_mut().zip(steps) {
                *floats =
                    step[lane].to_le_bytes().map(|code| scale * (f32::from(code) - f32::from(grid.bias())) + offset);
            }
        }
        if quant.is_rotated() {
            isa.run(TurnBack(floats));
        }
        into[block.columns].copy_from_slice(&floats[..columns]);
    }
}

struct TurnBack<'a>(&'a mut [f32]);

impl Kernel for TurnBack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        turn_head(s, self.0);
        // The weights were turned without being scaled back to their length.
        self.0.iter_mut().for_each(|x| *x /= ROTATION.isqrt() as f32);
    }
}
