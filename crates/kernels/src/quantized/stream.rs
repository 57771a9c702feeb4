//! The product of one row with a panel of quantized weights, as in decoding. Memory sets its speed, so each weight is
//! multiplied as it is decoded, and those ahead are asked for at an even pace.

use std::ops::Range;

use super::decode::{Decoder, Known, PART_STEPS, each, with_quant};
use super::inputs::{DOT_COLUMNS, Dot, Head, group_words};
use super::quant::blocks;
use super::{BLOCK, Grid, Inputs, MOST_GROUPS, Quant};
use crate::bytes::{ByteKernel, Bytes, DOT_STEPS};
use crate::matmul::{RowSums, STREAM_AHEAD};
use crate::simd::{CACHE_LINE, LANES, Simd, prefetch};

/// A block's scales lie at its end and are read first, so the lead must cover a block besides.
const LEAD: usize = STREAM_AHEAD + LANES * BLOCK;

/// Both of `quants` must be on one grid, and `band` must be one row.
pub(super) struct RowByPanel<'a> {
    pub(super) inputs: &'a Inputs,
    pub(super) band: &'a Range<usize>,
    pub(super) quants: [Quant; 2],
    pub(super) panel: &'a [u8],
    pub(super) columns: usize,
}

impl ByteKernel for RowByPanel<'_> {
    /// `None` where that would gain nothing.
    type Output = Option<RowSums>;

    #[inline(always)]
    fn run<B: Bytes>(self, b: B) -> Option<RowSums> {
        if const { B::STREAMS } { Some(self.sums(b)) } else { None }
    }
}

impl RowByPanel<'_> {
    #[inline(always)]
    fn sums<B: Bytes>(self, b: B) -> RowSums {
        let Self { inputs, band, quants, panel, columns } = self;
        let (grid, mut sums, mut factors) = (Grid::of(quants), [[0.0; LANES]; 2], [[[0.0; LANES]; MOST_GROUPS]; 2]);
        for block in blocks(quants, columns) {
            let left = inputs.block(grid, columns, band, block.columns.start);
            for ((quant, bytes), sums) in quants.into_iter().zip(block.strips).zip(&mut sums) {
                let (stored, columns) = (&panel[bytes], block.columns.len());
                with_quant!(quant, Q => {
                    add_strip::<B, Q, { Q::QUANT.grid().is_wide() }>(b, left, stored, columns, &mut factors, sums);
                });
            }
        }
        sums
    }
}

/// Adds the product of one block of the row and of a strip to `sums`.
#[inline(always)]
fn add_strip<B: Bytes, Q: Known, const WIDE: bool>(
    b: B,
    left: &[u32],
    stored: &[u8],
    columns: usize,
    [scales, offsets]: &mut [[[f32; LANES]; MOST_GROUPS]; 2],
    sums: &mut [f32; LANES],
) {
    let (s, block, groups) = (b.simd(), Q::QUANT.split(stored, columns), Decoder::<B, Q>::GROUPS);
    let (unit, group) = (Decoder::<B, Q>::UNIT.columns, const { Q::QUANT.grid().group() });
    let (words, dots) = (group_words(group), group / DOT_COLUMNS);
    let pace = const { LANES * Q::QUANT.row_bytes(BLOCK) * DOT_COLUMNS / BLOCK };
    let (mut total, mut ahead) = (s.load(sums), stored.as_ptr().wrapping_add(LEAD));
    for index in 0..columns.div_ceil(unit) {
        let (decoder, scales) = (Decoder::<B, Q>::new(b, block, index), &mut scales[index * groups..][..groups]);
        decoder.scales(scales, &mut offsets[index * groups..][..groups]);
        let left = &left[index * groups * words..][..groups * words];
        for part in 0..Decoder::<B, Q>::PARTS {
            let (mut sum, mut steps) = ([[b.splat(0)]], [[0; LANES]; DOT_STEPS]);
            each!(dot < 4 => if dot * DOT_COLUMNS < unit {
                (0..pace.div_ceil(CACHE_LINE)).for_each(|line| prefetch(ahead.wrapping_add(line * CACHE_LINE)));
                ahead = ahead.wrapping_add(pace);
                each!(step < 4 => b.store(&mut steps[step], decoder.codes(part, DOT_STEPS * dot + step)));
                let (group, within) = (part * (PART_STEPS / DOT_STEPS / dots) + dot / dots, dot % dots);
                let left = &left[group * words..][..words];
                if within == 0 {
                    sum = [[b.start::<WIDE>(Head::of(left).excess[0])]];
                }
                let bytes = left.as_ptr().wrapping_byte_add(size_of::<Head>() + within * size_of::<Dot>());
                // SAFETY: a group is a head and `dots` dots.
                unsafe { b.dot::<1, 1, WIDE>(&mut sum, bytes, [&steps]) };
                if within == dots - 1 {
                    let scale = s.mul(s.splat(Head::of(left).scales[0]), s.load(&scales[group]));
                    total = s.mul_add(b.to_floats(sum[0][0]), scale, total);
                }
            });
        }
    }
    if const { Q::QUANT.has_offsets() } {
        for (left, offsets) in left.chunks_exact(words).zip(offsets) {
            total = s.mul_add(s.splat(Head::of(left).totals[0]), s.load(offsets), total);
        }
    }
    s.store(sums, total);
}
