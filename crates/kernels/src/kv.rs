//! Paged storage for keys and values, laid out as the right sides of attention's two products.
//!
//! A block is contiguous, so untouched blocks cost no memory: `[layer][head][page][keys, values]`. A page is 16 tokens
//! of one head, in bf16. Its keys are `[dim / 2][16 tokens][2 dims]`, and its values `[dim / 32][8][32 dims][2 tokens]`.
//! In f16, each run of 16 pairs is stored as its first elements and then its second ones.

use std::array::from_fn;
use std::io;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::MAX_HEAD_DIM;
use crate::arena::{Arena, Growth, MEMORY_PAGE, NotFinite};
use crate::simd::LANES;
use crate::tile::PANEL;

/// Tokens in a page. A block is a whole number of pages.
pub const PAGE_TOKENS: usize = LANES;

/// How a key's or a value's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvElement {
    /// Some CPUs multiply it as it is.
    Bf16,
    /// Eight times as precise, and at most 65,504.
    F16,
}

impl KvElement {
    /// Attention multiplies a page's unused slots by zero, so what is stored must always be finite.
    #[inline(always)]
    #[allow(clippy::manual_clamp, reason = "`clamp` lets NaN through")]
    fn narrow(self, floats: &[f32; LANES]) -> [u16; LANES] {
        let mut narrowed = [0; LANES];
        match self {
            Self::Bf16 => {
                for (narrowed, x) in narrowed.iter_mut().zip(floats) {
                    let bits = x.min(bf16::MAX.to_f32_const()).max(bf16::MIN.to_f32_const()).to_bits();
                    *narrowed = ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16;
                }
            }
            Self::F16 => {
                let finite = floats.map(|x| x.min(f16::MAX.to_f32_const()).max(f16::MIN.to_f32_const()));
                bytemuck::cast_slice_mut::<_, f16>(&mut narrowed).convert_from_f32_slice(&finite);
            }
        }
        narrowed
    }

    #[inline(always)]
    fn widen(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => f32::from_bits(u32::from(bits) << 16),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }

    /// Where an element of one of [`LANES`] pairs is among them.
    #[inline(always)]
    fn place(self, pair: usize, element: usize) -> usize {
        match self {
            Self::Bf16 => 2 * pair + element,
            Self::F16 => pair + LANES * element,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub element: KvElement,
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

impl Slot {
    /// Where `position` is in a sequence that has these blocks.
    #[inline(always)]
    pub fn of(blocks: &[u32], block_size: usize, position: usize) -> Self {
        Self { block: blocks[position / block_size], offset: position % block_size }
    }
}

/// Clones share the storage. Threads may use different blocks at once; who owns which is the caller's to arrange.
#[derive(Clone)]
pub struct KvCache {
    arena: Arena,
    shape: KvShape,
}

impl KvCache {
    pub fn new(shape: KvShape, blocks: usize, growth: Growth) -> io::Result<Self> {
        assert!(shape.block_size.is_multiple_of(PAGE_TOKENS));
        assert!(shape.head_dim.is_multiple_of(LANES) && shape.head_dim <= MAX_HEAD_DIM);
        Ok(Self { arena: Arena::new(blocks, shape.block_bytes(), growth)?, shape })
    }

    pub fn shape(&self) -> KvShape {
        self.shape
    }

    /// Copies a block's [`KvShape::content_bytes`] out.
    pub fn read_block(&self, block: u32, into: &mut [u8]) {
        self.arena.read(block, self.shape.content_bytes(), into);
    }

    /// The reverse of [`Self::read_block`]. A refusal leaves the block as it was.
    pub fn write_block(&self, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        let infinity = match self.shape.element {
            KvElement::Bf16 => bf16::INFINITY.to_bits(),
            KvElement::F16 => f16::INFINITY.to_bits(),
        };
        let exponents = from.as_chunks().0.iter().map(|&bits| u16::from_le_bytes(bits) & infinity);
        if exponents.fold(false, |found, exponent| found | (exponent == infinity)) {
            return Err(NotFinite);
        }
        self.arena.write(block, self.shape.content_bytes(), from);
        Ok(())
    }

    /// Gives a block's memory back to the system.
    pub fn discard(&self, block: u32) {
        self.arena.discard(block);
    }

    /// The page that holds `slot`: [`KvShape::page_len`] pairs.
    #[inline(always)]
    pub(crate) fn page(&self, layer: usize, head: usize, slot: Slot) -> *const u32 {
        let shape = &self.shape;
        assert!(slot.offset < shape.block_size, "no such slot");
        assert!(layer < shape.layers && head < shape.heads, "no such head");
        let page = (layer * shape.heads + head) * shape.pages() + slot.offset / PAGE_TOKENS;
        self.arena.start::<u32>(slot.block).wrapping_add(page * shape.page_len())
    }

    /// Stores one token's key and value for one head.
    #[inline(always)]
    pub(crate) fn write(&self, layer: usize, head: usize, slot: Slot, key: &[f32], value: &[f32]) {
        let token = self.token(layer, head, slot);
        // An arm for each, so that the places of the elements are constants in it.
        match self.shape.element {
            KvElement::Bf16 => Token { element: KvElement::Bf16, ..token }.write(key, value),
            KvElement::F16 => Token { element: KvElement::F16, ..token }.write(key, value),
        }
    }

    #[inline(always)]
    pub(crate) fn read(&self, layer: usize, head: usize, slot: Slot, key: &mut [f32], value: &mut [f32]) {
        let token = self.token(layer, head, slot);
        let widen = |stored: &AtomicU16| self.shape.element.widen(stored.load(Relaxed));
        for (strip, (key, value)) in key.as_chunks_mut().0.iter_mut().zip(value.as_chunks_mut().0).enumerate() {
            (*key, *value) = (token.keys(strip).map(widen), token.values(strip).map(widen));
        }
    }

    #[inline(always)]
    fn token(&self, layer: usize, head: usize, slot: Slot) -> Token<'_> {
        let len = self.shape.page_len();
        // SAFETY: the page is in the storage. Tokens of one page are written from several threads, hence the atomics,
        // which cost nothing over plain stores.
        let page = unsafe { std::slice::from_raw_parts(self.page(layer, head, slot).cast::<AtomicU16>(), 2 * len) };
        let (keys, values) = page.split_at(len);
        Token {
            keys: keys.as_chunks().0,
            values: values.as_chunks().0,
            index: slot.offset % PAGE_TOKENS,
            element: self.shape.element,
        }
    }
}

/// One token's elements in a page, by strips of [`LANES`] dimensions.
struct Token<'a> {
    keys: &'a [[AtomicU16; LANES * PAGE_TOKENS]],
    values: &'a [[AtomicU16; 2 * LANES]],
    index: usize,
    element: KvElement,
}

impl<'a> Token<'a> {
    #[inline(always)]
    fn write(&self, key: &[f32], value: &[f32]) {
        for (strip, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
            let (key, value) = (self.element.narrow(key), self.element.narrow(value));
            self.keys(strip).into_iter().zip(key).for_each(|(stored, bits)| stored.store(bits, Relaxed));
            self.values(strip).into_iter().zip(value).for_each(|(stored, bits)| stored.store(bits, Relaxed));
        }
    }

    #[inline(always)]
    fn keys(&self, strip: usize) -> [&'a AtomicU16; LANES] {
        let keys = &self.keys[strip];
        from_fn(|dim| &keys[dim / 2 * 2 * PAGE_TOKENS + self.element.place(self.index, dim % 2)])
    }

    #[inline(always)]
    fn values(&self, strip: usize) -> [&'a AtomicU16; LANES] {
        let values = &self.values[strip / 2 * PAGE_TOKENS + self.index / 2 * 2 + strip % 2];
        from_fn(|dim| &values[self.element.place(dim, self.index % 2)])
    }
}
