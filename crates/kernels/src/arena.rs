//! Equal blocks of memory that cost nothing until they are written, and nothing again once they are discarded.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapRaw, UncheckedAdvice};

use crate::buffer::{Buffer, HUGE_PAGE};

/// The smallest page of memory that a system has.
pub(crate) const MEMORY_PAGE: usize = 4096;

/// Whether a cache ever gives blocks back to the system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    /// It keeps every block that it has used, so it can lie on huge pages.
    Grows,
    /// A huge page would bring a block's discarded neighbours back with it, so only whole blocks lie on them.
    GrowsAndShrinks,
}

/// Bytes that hold an infinity or a NaN, and so are not a block that any kernel wrote.
#[derive(Debug)]
pub struct NotFinite;

/// Clones share the storage. Threads may use different blocks at once; who owns which is the caller's to arrange.
#[derive(Clone)]
pub(crate) struct Arena {
    memory: Arc<MmapRaw>,
    blocks: usize,
    block_bytes: usize,
}

impl Arena {
    pub(crate) fn new(blocks: usize, block_bytes: usize, growth: Growth) -> io::Result<Self> {
        let bytes = blocks.checked_mul(block_bytes).ok_or(io::ErrorKind::OutOfMemory)?;
        let huge = growth == Growth::Grows || block_bytes.is_multiple_of(HUGE_PAGE);
        Ok(Self { memory: Arc::new(Buffer::on_pages(bytes, huge)?.into_raw()), blocks, block_bytes })
    }

    #[inline(always)]
    pub(crate) fn start<T>(&self, block: u32) -> *mut T {
        assert!((block as usize) < self.blocks, "no such block");
        self.memory.as_mut_ptr().wrapping_add(block as usize * self.block_bytes).cast()
    }

    /// Copies out the first `len` bytes of a block.
    pub(crate) fn read(&self, block: u32, len: usize, into: &mut [u8]) {
        for (into, word) in into.as_chunks_mut().0.iter_mut().zip(self.words(block, len)) {
            *into = word.load(Relaxed).to_le_bytes();
        }
    }

    pub(crate) fn write(&self, block: u32, len: usize, from: &[u8]) {
        for (&from, word) in from.as_chunks().0.iter().zip(self.words(block, len)) {
            word.store(u64::from_le_bytes(from), Relaxed);
        }
    }

    /// Gives back the pages that lie wholly within a block.
    pub(crate) fn discard(&self, block: u32) {
        assert!((block as usize) < self.blocks, "no such block");
        // SAFETY: the call only reads a constant of the system.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = block as usize * self.block_bytes;
        let (start, end) = (start.next_multiple_of(page), (start + self.block_bytes) / page * page);
        if start < end {
            // SAFETY: nobody is using the block, and zeros are valid content. A failure only leaves the memory in use.
            let _ = unsafe { self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
        }
    }

    fn words(&self, block: u32, len: usize) -> &[AtomicU64] {
        assert!(len <= self.block_bytes);
        // SAFETY: a block is aligned, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start(block), len / size_of::<u64>()) }
    }
}
