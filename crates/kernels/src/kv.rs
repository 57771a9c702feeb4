//! Paged storage for keys and values, laid out as the right sides of attention's two products.
//!
//! A block is contiguous, so untouched blocks cost no memory: `[layer][head][page][keys, values]`. A page is 16 tokens
//! of one head, in bf16. Its keys are `[dim / 2][16 tokens][2 dims]`, and its values `[dim / 32][8][32 dims][2 tokens]`.

use std::io;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use half::bf16;

use crate::MAX_HEAD_DIM;
use crate::buffer::{Buffer, Shared};
use crate::simd::LANES;
use crate::tile::PANEL;

/// Tokens in a page. A block is a whole number of pages.
pub const PAGE_TOKENS: usize = LANES;

const MEMORY_PAGE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub block_size: usize,
}

impl KvShape {
    /// The memory that a block takes.
    pub fn block_bytes(&self) -> usize {
        let bytes = self.layers * self.heads * self.pages() * self.page_len() * size_of::<u32>();
        // An odd number of memory pages spreads one head's pages over all the sets of the CPU's caches.
        (bytes.div_ceil(MEMORY_PAGE) | 1) * MEMORY_PAGE
    }

    pub(crate) fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(PANEL)
    }

    fn pages(&self) -> usize {
        self.block_size / PAGE_TOKENS
    }

    /// Pairs of bf16 in a page: half are keys, half values.
    pub(crate) fn page_len(&self) -> usize {
        self.padded_dim() * PAGE_TOKENS
    }
}

/// The place of one token's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub block: u32,
    /// Tokens before it in its block.
    pub offset: usize,
}

pub struct KvCache {
    buffer: Buffer,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    shape: KvShape,
    blocks: usize,
    block_len: usize,
}

impl Layout {
    /// Where the page that holds `slot` starts, in pairs.
    #[inline(always)]
    fn page_start(&self, layer: usize, head: usize, slot: Slot) -> usize {
        let shape = &self.shape;
        assert!((slot.block as usize) < self.blocks && slot.offset < shape.block_size, "no such slot");
        assert!(layer < shape.layers && head < shape.heads, "no such head");
        let page = (layer * shape.heads + head) * shape.pages() + slot.offset / PAGE_TOKENS;
        slot.block as usize * self.block_len + page * shape.page_len()
    }
}

impl KvCache {
    pub fn new(shape: KvShape, blocks: usize) -> io::Result<Self> {
        assert!(shape.block_size.is_multiple_of(PAGE_TOKENS));
        assert!(shape.head_dim.is_multiple_of(LANES) && shape.head_dim <= MAX_HEAD_DIM);
        let buffer = Buffer::zeroed(blocks.checked_mul(shape.block_bytes()).ok_or(io::ErrorKind::OutOfMemory)?)?;
        Ok(Self { buffer, layout: Layout { shape, blocks, block_len: shape.block_bytes() / size_of::<u32>() } })
    }

    pub fn shape(&self) -> KvShape {
        self.layout.shape
    }

    #[inline(always)]
    pub(crate) fn page(&self, layer: usize, head: usize, slot: Slot) -> &[u32] {
        &self.buffer.as_slice()[self.layout.page_start(layer, head, slot)..][..self.layout.shape.page_len()]
    }

    pub(crate) fn writer(&mut self, layer: usize) -> KvWriter {
        KvWriter { shared: self.buffer.share(), layout: self.layout, layer }
    }
}

/// Writes tokens of one layer from many threads. It must not outlive the borrow that made it.
#[derive(Clone, Copy)]
pub(crate) struct KvWriter {
    shared: Shared,
    layout: Layout,
    layer: usize,
}

impl KvWriter {
    #[inline(always)]
    pub(crate) fn write(&self, head: usize, slot: Slot, key: &[f32], value: &[f32]) {
        let (start, len) = (self.layout.page_start(self.layer, head, slot), self.layout.shape.page_len());
        // SAFETY: the page is in the buffer, and nothing reads it meanwhile. Tokens of one page are written from
        // several threads, hence the atomics, which cost nothing over plain stores.
        let page = unsafe { std::slice::from_raw_parts(self.shared.at::<AtomicU16>(2 * start), 2 * len) };
        let (keys, values) = page.split_at(len);
        let token = slot.offset % PAGE_TOKENS;
        let keys = keys.as_chunks::<2>().0.as_chunks::<PAGE_TOKENS>().0;
        for (keys, key) in keys.chunks(LANES / 2).zip(key.as_chunks().0) {
            for (tokens, pair) in keys.iter().zip(narrow(key).as_chunks::<2>().0) {
                tokens[token][0].store(pair[0], Relaxed);
                tokens[token][1].store(pair[1], Relaxed);
            }
        }
        let values = values.as_chunks::<2>().0.as_chunks::<LANES>().0;
        for (index, value) in value.as_chunks().0.iter().enumerate() {
            let dims = &values[index / 2 * PAGE_TOKENS + token / 2 * 2 + index % 2];
            dims.iter().zip(narrow(value)).for_each(|(tokens, bits)| tokens[token % 2].store(bits, Relaxed));
        }
    }
}

/// Rounds to bf16. Attention multiplies a page's unused slots by zero, so what is stored must always be finite.
#[inline(always)]
#[allow(clippy::manual_clamp, reason = "`clamp` lets NaN through")]
fn narrow(floats: &[f32; LANES]) -> [u16; LANES] {
    let mut narrowed = [0; LANES];
    for (narrowed, x) in narrowed.iter_mut().zip(floats) {
        let bits = x.min(bf16::MAX.to_f32_const()).max(bf16::MIN.to_f32_const()).to_bits();
        *narrowed = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
    }
    narrowed
}
