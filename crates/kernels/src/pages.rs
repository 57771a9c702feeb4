//! Pages of KV as the right sides of products, and what every use of the keys' product shares.

use crate::kv::{KvElement, PAGE_TOKENS, Scales};
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{Accumulators, Element, GROUP, PANEL, Panel, operand_offset, product};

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

/// Multiplies a number for each token of a page by the scale of its key (`half` 0) or value (1), if it has one.
///
/// # Safety
/// `page` must be a page of heads that are padded to `width`.
#[inline(always)]
pub(crate) unsafe fn scaled<S: Simd, E: Element>(
    s: S,
    x: S::Vector,
    page: *const E,
    width: usize,
    half: usize,
) -> S::Vector {
    if const { !matches!(E::KIND, KvElement::Int8) } {
        return x;
    }
    // SAFETY: the caller's promise.
    let (scales, mut floats) = (unsafe { &*page.add(2 * width * PAGE_TOKENS).cast::<Scales>() }, [0.0; LANES]);
    for (float, &bits) in floats.iter_mut().zip(&scales[half]) {
        *float = f32::from_bits(u32::from(bits) << 16);
    }
    s.mul(x, s.load(&floats))
}

/// The keys of two pages: 32 tokens. Multiplying by them fetches those pages' values.
pub(crate) struct Keys<E> {
    pub(crate) pages: [*const E; 2],
    pub(crate) width: usize,
}

impl<E: Element> Keys<E> {
    /// Writes the scores of a tile's first `rows` queries to `out`, whose rows are `stride` floats apart.
    ///
    /// # Safety
    /// As for [`product`].
    #[inline(always)]
    pub(crate) unsafe fn score<S: Simd>(
        mut self,
        s: S,
        queries: *const S::Operand,
        rows: usize,
        out: *mut f32,
        stride: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            product(s, queries, rows, &mut self, out, stride);
            for (index, page) in
                self.pages.into_iter().enumerate().filter(|_| const { matches!(E::KIND, KvElement::Int8) })
            {
                let scales = scaled(s, s.splat(1.0), page, self.width, 0);
                for row in 0..rows {
                    let scores = &mut *out.add(row * stride + index * LANES).cast();
                    s.store(scores, s.mul(s.load(scores), scales));
                }
            }
        }
    }
}

impl<E: Element> Panel for Keys<E> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        for group in 0..self.width / PANEL {
            for step in 0..PANEL / 2 {
                let offset = (group * PANEL + 2 * step) * PAGE_TOKENS;
                // SAFETY: a page has `width / 2` steps of keys, and as many values after them.
                unsafe {
                    let right = [self.pages[0].add(offset), self.pages[1].add(offset)];
                    prefetch(right[0].add(self.width * PAGE_TOKENS).cast());
                    prefetch(right[1].add(self.width * PAGE_TOKENS).cast());
                    sums.add(s, left.add(group * GROUP + 2 * step), right);
                }
            }
        }
    }
}

/// The 32 dimensions from `dim` on of some pages' values. Multiplying by them fetches as many keys of the `next` pages.
pub(crate) struct Values<'a, E> {
    pub(crate) pages: &'a [*const E],
    pub(crate) next: &'a [*const E],
    pub(crate) width: usize,
    pub(crate) dim: usize,
}

impl<E: Element> Panel for Values<'_, E> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, A: Accumulators<S>>(&mut self, s: S, left: *const S::Operand, sums: &mut A) {
        for (index, (page, next)) in self.pages.iter().zip(self.next).enumerate() {
            if const { matches!(E::KIND, KvElement::Int8) } {
                prefetch(next.wrapping_add(2 * self.width * PAGE_TOKENS).cast());
            }
            for step in 0..PAGE_TOKENS / 2 {
                let offset = self.dim * PAGE_TOKENS + 2 * step * PANEL;
                prefetch(next.wrapping_add(offset).cast());
                if const { size_of::<E>() > 1 } {
                    prefetch(next.wrapping_add(offset + PANEL).cast());
                }
                // SAFETY: the tile has a weight for each token of each page.
                unsafe {
                    let right = page.add(self.width * PAGE_TOKENS + offset);
                    let left = left.add(operand_offset(0, 0, index * PAGE_TOKENS) + 2 * step);
                    sums.add(s, left, [right, right.add(PANEL)]);
                }
            }
        }
    }
}
