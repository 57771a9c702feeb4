//! Pages of KV as the right sides of products, and what every use of the keys' product shares.

use crate::kv::PAGE_TOKENS;
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{Accumulators, GROUP, PANEL, Panel, operand_offset};

/// Makes one head's `query` row `slot` of a tile, times `scale`.
///
/// # Safety
/// The tile must have room for the head, padded to a multiple of [`PANEL`].
#[inline(always)]
pub(crate) unsafe fn put_query<S: Simd>(s: S, query: &[f32], scale: f32, tile: *mut S::Operand, slot: usize) {
    let (source, width) = (query.as_chunks().0, query.len().next_multiple_of(PANEL));
    let scale = s.splat(scale);
    for index in 0..width / LANES {
        let scaled = s.mul(s.load(source.get(index).unwrap_or(&[0.0; LANES])), scale);
        // SAFETY: the caller's promise.
        unsafe { s.store_operands(tile.add(operand_offset(width, slot, index * LANES)), scaled) };
    }
}

#[inline(always)]
pub(crate) fn maximum<S: Simd>(s: S, scores: &[f32]) -> f32 {
    let mut maxima = [s.splat(f32::NEG_INFINITY); 2];
    for [low, high] in scores.as_chunks().0.as_chunks().0 {
        maxima = [s.max(maxima[0], s.load(low)), s.max(maxima[1], s.load(high))];
    }
    s.largest(s.max(maxima[0], maxima[1]))
}

/// The keys of two pages: 32 tokens.
pub(crate) struct Keys<const F16: bool> {
    pub(crate) pages: [*const u32; 2],
    pub(crate) width: usize,
}

impl<const F16: bool> Panel for Keys<F16> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        for group in 0..self.width / PANEL {
            for step in 0..PANEL / 2 {
                let offset = (group * PANEL / 2 + step) * PAGE_TOKENS;
                // SAFETY: a page has `width / 2` steps of keys, and as many values after them.
                unsafe {
                    let right = [self.pages[0].add(offset), self.pages[1].add(offset)];
                    prefetch(right[0].add(self.width * PAGE_TOKENS / 2).cast());
                    prefetch(right[1].add(self.width * PAGE_TOKENS / 2).cast());
                    sums.add::<F16>(s, left.add(group * GROUP + 2 * step), right);
                }
            }
        }
    }
}

/// 32 dimensions of some pages' values.
pub(crate) struct Values<'a, const F16: bool> {
    pub(crate) pages: &'a [*const u32],
    /// Where they start in each page.
    pub(crate) offset: usize,
}

impl<const F16: bool> Panel for Values<'_, F16> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        for (index, page) in self.pages.iter().enumerate() {
            for step in 0..PAGE_TOKENS / 2 {
                // SAFETY: the tile has a weight for each token of each page.
                unsafe {
                    let right = page.add(self.offset + step * PANEL);
                    let left = left.add(operand_offset(0, 0, index * PAGE_TOKENS) + 2 * step);
                    sums.add::<F16>(s, left, [right, right.add(LANES)]);
                }
            }
        }
    }
}
