//! Paged storage for keys and values, laid out as the right sides of attention's two products.
//!
//! A block is contiguous, so untouched blocks cost no memory: `[layer][head][page][keys, values]`. A page is 16 tokens
//! of one head, in bf16. Its keys are `[dim / 2][16 tokens][2 dims]`, and its values `[dim / 32][8][32 dims][2 tokens]`.
//! In f16 and int8, each run of 16 pairs is stored as its first elements and then its second ones. An int8 page ends with
//! the bf16 scales of its 16 keys and of its 16 values.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI8, AtomicU16};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::MAX_HEAD_DIM;
use crate::arena::{Arena, Growth, MEMORY_PAGE, NotFinite};
use crate::hadamard::turn_head;
use crate::simd::{LANES, ROUNDER, Simd};
use crate::tile::PANEL;

/// Tokens in a page. A block is a whole number of pages.
pub const PAGE_TOKENS: usize = LANES;

/// The bits of the scales of an int8 page: those of its keys, and those of its values.
pub(crate) type Scales = [[u16; PAGE_TOKENS]; 2];

/// How a key's or a value's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvElement {
    /// Some CPUs multiply it as it is.
    Bf16,
    /// Eight times as precise, and at most 65,504.
    F16,
    /// Bytes, with a scale for each key and each value. Keys and queries are turned by the Hadamard matrix first, since
    /// keys have a few dimensions that dwarf the others.
    Int8,
}

impl KvElement {
    const fn bytes(self) -> usize {
        if matches!(self, Self::Int8) { 1 } else { 2 }
    }

    /// To a page's floats, which for int8 are its scales. Attention multiplies a page's unused slots by zero, so what is
    /// stored must always be finite.
    #[inline(always)]
    #[allow(clippy::manual_clamp, reason = "`clamp` lets NaN through")]
    fn narrow(self, floats: &[f32; LANES]) -> [u16; LANES] {
        let mut narrowed = [0; LANES];
        match self {
            Self::Bf16 | Self::Int8 => {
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
            Self::Bf16 | Self::Int8 => f32::from_bits(u32::from(bits) << 16),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }

    /// Where an element of one of [`LANES`] pairs is among them.
    #[inline(always)]
    fn place(self, pair: usize, element: usize) -> usize {
        match self {
            Self::Bf16 => 2 * pair + element,
            Self::F16 | Self::Int8 => pair + LANES * element,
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
        self.layers * self.heads * self.pages() * self.page_bytes()
    }

    pub(crate) fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(PANEL)
    }

    fn pages(&self) -> usize {
        self.block_size / PAGE_TOKENS
    }

    /// The elements in a page's keys, and in its values.
    #[inline(always)]
    pub(crate) fn half_page(&self) -> usize {
        self.padded_dim() * PAGE_TOKENS
    }

    #[inline(always)]
    fn page_bytes(&self) -> usize {
        let scales = if self.element == KvElement::Int8 { size_of::<Scales>() } else { 0 };
        2 * self.half_page() * self.element.bytes() + scales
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
        let (infinity, page) = (bf16::INFINITY.to_bits(), self.shape.page_bytes());
        let (infinity, floats) = match self.shape.element {
            KvElement::Bf16 => (infinity, page),
            KvElement::F16 => (f16::INFINITY.to_bits(), page),
            KvElement::Int8 => (infinity, size_of::<Scales>()),
        };
        let floats = from.chunks_exact(page).flat_map(|bytes| bytes[page - floats..].as_chunks().0);
        let exponents = floats.map(|&bits| u16::from_le_bytes(bits) & infinity);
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

    /// The page that holds `slot`.
    #[inline(always)]
    pub(crate) fn page<E>(&self, layer: usize, head: usize, slot: Slot) -> *const E {
        let shape = &self.shape;
        assert!(slot.offset < shape.block_size, "no such slot");
        assert!(layer < shape.layers && head < shape.heads, "no such head");
        let page = (layer * shape.heads + head) * shape.pages() + slot.offset / PAGE_TOKENS;
        self.arena.start::<u8>(slot.block).wrapping_add(page * shape.page_bytes()).cast()
    }

    /// Stores one token's key and value for one head. The key is spoilt.
    #[inline(always)]
    pub(crate) fn write<S: Simd>(
        &self,
        s: S,
        (layer, head): (usize, usize),
        slot: Slot,
        key: &mut [f32],
        value: &[f32],
    ) {
        // An arm for each, so that the places of the elements are constants in it.
        match self.shape.element {
            KvElement::Bf16 => self.token(KvElement::Bf16, layer, head, slot).write_floats(key, value),
            KvElement::F16 => self.token(KvElement::F16, layer, head, slot).write_floats(key, value),
            KvElement::Int8 => {
                turn_head(s, key);
                self.token(KvElement::Int8, layer, head, slot).write_bytes(s, key, value);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn read<S: Simd>(
        &self,
        s: S,
        (layer, head): (usize, usize),
        slot: Slot,
        key: &mut [f32],
        value: &mut [f32],
    ) {
        let element = self.shape.element;
        if element == KvElement::Int8 {
            let token = self.token::<AtomicI8>(element, layer, head, slot);
            let scales = [0, 1].map(|half| element.widen(token.scale(half).load(Relaxed)));
            token.read([key, value], |half, stored| scales[half] * f32::from(stored.load(Relaxed)));
            turn_head(s, key);
        } else {
            let token = self.token::<AtomicU16>(element, layer, head, slot);
            token.read([key, value], |_, stored| element.widen(stored.load(Relaxed)));
        }
    }

    /// `A` is an atomic of the size of `element`.
    #[inline(always)]
    fn token<A>(&self, element: KvElement, layer: usize, head: usize, slot: Slot) -> Token<'_, A> {
        let len = self.shape.half_page();
        // SAFETY: the page is in the storage. Tokens of one page are written from several threads, hence the atomics,
        // which cost nothing over plain stores.
        let page = unsafe {
            std::slice::from_raw_parts(self.page(layer, head, slot), self.shape.page_bytes() / size_of::<A>())
        };
        let ((keys, rest), index) = (page.split_at(len), slot.offset % PAGE_TOKENS);
        let (values, scales) = rest.split_at(len);
        Token { keys: keys.as_chunks().0, values: values.as_chunks().0, scales, index, element }
    }
}

/// One token's elements in a page, by strips of [`LANES`] dimensions.
struct Token<'a, A> {
    keys: &'a [[A; LANES * PAGE_TOKENS]],
    values: &'a [[A; 2 * LANES]],
    /// The page's [`Scales`], if it has any.
    scales: &'a [A],
    index: usize,
    element: KvElement,
}

impl<A> Token<'_, A> {
    /// An element of the key (`half` 0) or of the value (1).
    #[inline(always)]
    fn at(&self, half: usize, strip: usize, dim: usize) -> &A {
        match half {
            0 => &self.keys[strip][dim / 2 * 2 * PAGE_TOKENS + self.element.place(self.index, dim % 2)],
            _ => {
                let values = &self.values[strip / 2 * PAGE_TOKENS + self.index / 2 * 2 + strip % 2];
                &values[self.element.place(dim, self.index % 2)]
            }
        }
    }

    #[inline(always)]
    fn read(&self, into: [&mut [f32]; 2], widen: impl Fn(usize, &A) -> f32) {
        for (half, into) in into.into_iter().enumerate() {
            for (dim, into) in into.iter_mut().enumerate() {
                *into = widen(half, self.at(half, dim / LANES, dim % LANES));
            }
        }
    }
}

impl Token<'_, AtomicU16> {
    #[inline(always)]
    fn write_floats(&self, key: &[f32], value: &[f32]) {
        for (strip, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
            let (key, value) = (self.element.narrow(key), self.element.narrow(value));
            (0..LANES).for_each(|dim| self.at(0, strip, dim).store(key[dim], Relaxed));
            (0..LANES).for_each(|dim| self.at(1, strip, dim).store(value[dim], Relaxed));
        }
    }
}

impl Token<'_, AtomicI8> {
    #[inline(always)]
    fn write_bytes<S: Simd>(&self, s: S, key: &[f32], value: &[f32]) {
        self.write_half(s, 0, key.as_chunks().0);
        self.write_half(s, 1, value.as_chunks().0);
    }

    #[inline(always)]
    fn write_half<S: Simd>(&self, s: S, half: usize, strips: &[[f32; LANES]]) {
        /// Rounding a scale to bf16 then never takes a value past 127.5 steps.
        const STEPS: f32 = 126.99;
        let mut largest = s.splat(1e-18);
        for strip in strips {
            largest = s.max(s.max(s.load(strip), s.sub(s.splat(0.0), s.load(strip))), largest);
        }
        let scale = self.element.narrow(&[s.largest(largest) / STEPS; LANES])[0];
        self.scale(half).store(scale, Relaxed);
        let (inverse, mut rounded) = (s.splat(self.element.widen(scale).recip()), [0.0; LANES]);
        for (strip, floats) in strips.iter().enumerate() {
            s.store(&mut rounded, s.mul_add(s.load(floats), inverse, s.splat(ROUNDER)));
            (0..LANES).for_each(|dim| self.at(half, strip, dim).store(rounded[dim].to_bits() as i8, Relaxed));
        }
    }

    #[inline(always)]
    fn scale(&self, half: usize) -> &AtomicU16 {
        let bytes = &self.scales[2 * (half * PAGE_TOKENS + self.index)..][..2];
        // SAFETY: the two bytes are aligned, and are only ever used together.
        unsafe { &*bytes.as_ptr().cast() }
    }
}
