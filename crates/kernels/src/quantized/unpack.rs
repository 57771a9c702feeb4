//! From one block of a stored strip to codes of a byte each, with their scales and offsets as floats.

use super::decode::{Decoder, Known, PART_STEPS, each, with_quant};
use super::quant::blocks;
use super::{BLOCK, Grid, MOST_GROUPS, Quant, ROTATION, repeated};
use crate::Isa;
use crate::bytes::{ByteKernel, Bytes, Step};
use crate::hadamard::turn_head;
use crate::simd::{Kernel, LANES, Simd};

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
        with_quant!(quant, Q => unpack::<B, Q>(b, stored, columns, into));
        if quant.stores_codes() {
            return Strip { codes: quant.split(stored, columns).0, scales: &into.scales, offsets: None };
        }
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

#[inline(always)]
fn unpack<B: Bytes, Q: Known>(b: B, stored: &[u8], columns: usize, into: &mut Unpacked) {
    let (groups, steps, block) = (Decoder::<B, Q>::GROUPS, Decoder::<B, Q>::STEPS, Q::QUANT.split(stored, columns));
    for index in 0..columns.div_ceil(4 * steps) {
        let decoder = Decoder::<B, Q>::new(b, block, index);
        decoder.scales(&mut into.scales[index * groups..][..groups], &mut into.offsets[index * groups..][..groups]);
        if const { !Q::QUANT.stores_codes() } {
            let codes = &mut into.codes[index * steps..][..steps];
            for part in 0..Decoder::<B, Q>::PARTS {
                each!(step < 16 => if step < steps {
                    b.store(&mut codes[PART_STEPS * part + step], decoder.codes(part, step));
                });
            }
        }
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
