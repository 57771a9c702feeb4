//! The register-blocked product of bytes.

use std::hint::black_box;

use super::{Bytes, LeftBlock, RightBlock};
use crate::matmul::{Lookahead, Sums, TileProduct};
use crate::simd::{LANES, Simd, prefetch_near};
use crate::tile::{TILE_ROWS, each_row, with_row_count};

/// A left side and one panel of weights.
pub(crate) struct BytePanel<'a> {
    pub(crate) left: &'a Bytes,
    pub(crate) right: &'a [RightBlock],
}

impl TileProduct for BytePanel<'_> {
    /// A block's scales count as a step.
    const STEP_BYTES: usize = size_of::<RightBlock>().div_ceil(LANES + 1);

    #[inline(always)]
    fn weights(&self) -> &[u8] {
        bytemuck::cast_slice(self.right)
    }

    #[inline(always)]
    fn passes<S: Simd>(rows: usize) -> usize {
        rows.div_ceil(S::ROWS)
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd>(&self, s: S, tile: usize, rows: usize, ahead: &mut Lookahead, out: &mut Sums) {
        let left = self.left.tile(tile);
        for first in (0..rows).step_by(S::ROWS) {
            // SAFETY: the caller's promise.
            with_row_count!(S::ROWS.min(rows - first), S::ROWS, R => unsafe {
                rows_product::<S, R>(s, left, first, self.right, ahead, out)
            });
        }
    }
}

/// The integers take all the registers, so each block's are added to floats in the nearest cache.
#[inline(always)]
unsafe fn rows_product<S: Simd, const R: usize>(
    s: S,
    left: &[LeftBlock],
    first: usize,
    right: &[RightBlock],
    ahead: &mut Lookahead,
    out: &mut Sums,
) {
    assert!(first + R <= TILE_ROWS);
    let out = &mut out.0[first..first + R];
    each_row!(row < R => out[row] = [[0.0; LANES]; 2]);
    for (left, right) in left.iter().zip(right) {
        let mut sums = [[s.start_integers(0); 2]; R];
        each_row!(row < R => sums[row] = [s.start_integers(left.excess[first + row]); 2]);
        for step in 0..LANES {
            ahead.step();
            if R == TILE_ROWS {
                prefetch_near(std::ptr::from_ref(left).wrapping_add(1).cast::<u8>().wrapping_add(64 * step));
            }
            let (words, fours) = (left.words.as_flattened()[first * LANES..].as_ptr(), right.words[step].as_ptr());
            // SAFETY: the block has these rows and this step; the rest is the caller's promise.
            unsafe { s.dot_bytes(&mut sums, words.add(step), LANES, [fours, fours.add(LANES)]) };
        }
        ahead.step();
        let mut scales = [[0.0; LANES]; 2];
        for (lane, pair) in right.scales.iter().enumerate() {
            (scales[0][lane], scales[1][lane]) = (f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000));
        }
        let scales = [s.load(&scales[0]), s.load(&scales[1])];
        // Or the compiler would keep a second copy of the floats, in registers that it does not have.
        let out = &mut black_box(&mut *out)[..R];
        each_row!(row < R => {
            let (own, [low, high]) = (s.splat(left.scales[first + row]), &mut out[row]);
            s.store(low, s.mul_add(s.to_floats(sums[row][0]), s.mul(own, scales[0]), s.load(low)));
            s.store(high, s.mul_add(s.to_floats(sums[row][1]), s.mul(own, scales[1]), s.load(high)));
        });
    }
}
