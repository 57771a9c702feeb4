//! Paged storage for keys and values, laid out as the right sides of attention's two products.
//!
//! A block is contiguous, so untouched blocks cost no memory: `[layer][head][page][keys, values]`. A page is 16 tokens
//! of one head, in bf16. Its keys are `[dim / 2][16 tokens][2 dims]`, and its values `[dim / 32][8][32 dims][2 tokens]`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use half::bf16;
use memmap2::MmapRaw;

use crate::MAX_HEAD_DIM;
use crate::buffer::Buffer;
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
        // An odd number of memory pages spreads one head's pages over all the sets of the CPU's caches.
        (self.content_bytes().div_ceil(MEMORY_PAGE) | 1) * MEMORY_PAGE
    }

    /// A block without the padding that follows it in memory.
    pub fn content_bytes(&self) -> usize {
        self.layers * self.heads * self.pages() * self.page_len() * size_of::<u32>()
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

/// Clones share the storage. Threads may use different blocks at once; who owns which is the caller's to arrange.
#[derive(Clone)]
pub struct KvCache {
    memory: Arc<MmapRaw>,
    shape: KvShape,
    blocks: usize,
    /// In pairs.
    block_len: usize,
}

/// Bytes that hold an infinity or a NaN, and so are not KV that any kernel wrote.
#[derive(Debug)]
pub struct NotFinite;

impl KvCache {
    pub fn new(shape: KvShape, blocks: usize) -> io::Result<Self> {
        assert!(shape.block_size.is_multiple_of(PAGE_TOKENS));
        assert!(shape.head_dim.is_multiple_of(LANES) && shape.head_dim <= MAX_HEAD_DIM);
        let buffer = Buffer::zeroed(blocks.checked_mul(shape.block_bytes()).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let block_len = shape.block_bytes() / size_of::<u32>();
        Ok(Self { memory: Arc::new(buffer.into_raw()), shape, blocks, block_len })
    }

    pub fn shape(&self) -> KvShape {
        self.shape
    }

    /// Copies a block's [`KvShape::content_bytes`] out.
    pub fn read_block(&self, block: u32, into: &mut [u8]) {
        for (into, word) in into.as_chunks_mut().0.iter_mut().zip(self.words(block)) {
            *into = word.load(Relaxed).to_le_bytes();
        }
    }

    /// The reverse of [`Self::read_block`]. A refusal leaves the block as it was.
    pub fn write_block(&self, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        const EXPONENT: u16 = bf16::INFINITY.to_bits();
        let exponents = from.as_chunks().0.iter().map(|&bits| u16::from_le_bytes(bits) & EXPONENT);
        if exponents.fold(false, |found, exponent| found | (exponent == EXPONENT)) {
            return Err(NotFinite);
        }
        for (&from, word) in from.as_chunks().0.iter().zip(self.words(block)) {
            word.store(u64::from_le_bytes(from), Relaxed);
        }
        Ok(())
    }

    fn words(&self, block: u32) -> &[AtomicU64] {
        let start = self.page(0, 0, Slot { block, offset: 0 });
        // SAFETY: a block starts at its first page, is aligned, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(start.cast(), self.shape.content_bytes() / size_of::<u64>()) }
    }

    /// The page that holds `slot`: [`KvShape::page_len`] pairs.
    #[inline(always)]
    pub(crate) fn page(&self, layer: usize, head: usize, slot: Slot) -> *const u32 {
        let shape = &self.shape;
        assert!((slot.block as usize) < self.blocks && slot.offset < shape.block_size, "no such slot");
        assert!(layer < shape.layers && head < shape.heads, "no such head");
        let page = (layer * shape.heads + head) * shape.pages() + slot.offset / PAGE_TOKENS;
        let start = slot.block as usize * self.block_len + page * shape.page_len();
        self.memory.as_mut_ptr().cast::<u32>().wrapping_add(start)
    }

    #[inline(always)]
    pub(crate) fn write(&self, layer: usize, head: usize, slot: Slot, key: &[f32], value: &[f32]) {
        let len = self.shape.page_len();
        // SAFETY: the page is in the storage. Tokens of one page are written from several threads, hence the atomics,
        // which cost nothing over plain stores.
        let page = unsafe { std::slice::from_raw_parts(self.page(layer, head, slot).cast::<AtomicU16>(), 2 * len) };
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
