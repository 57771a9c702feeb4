//! Zeroed, page-aligned memory that costs nothing until it is touched.

use std::io;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions, MmapRaw};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct Buffer(MmapMut);

impl Buffer {
    pub(crate) fn zeroed(bytes: usize) -> io::Result<Self> {
        Self::on_pages(bytes, true)
    }

    /// Asks for `huge` pages, or for small ones.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(crate) fn on_pages(bytes: usize, huge: bool) -> io::Result<Self> {
        // Linux aligns a mapping to huge pages only when its length is a whole number of them.
        let unit = if bytes < HUGE_PAGE / 4 { 64 } else { HUGE_PAGE };
        let len = bytes.max(1).checked_next_multiple_of(unit).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapOptions::new().len(len).map_anon()?;
        // Only advice: without huge pages everything works, a little slower.
        #[cfg(target_os = "linux")]
        let _ = map.advise(if huge { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
        Ok(Self(map))
    }

    pub(crate) fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    pub(crate) fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    /// Gives up references to the whole, so that threads can use different parts of it at any time.
    pub(crate) fn into_raw(self) -> MmapRaw {
        self.0.into()
    }

    pub(crate) fn share(&mut self) -> Shared {
        Shared(self.0.as_mut_ptr())
    }
}

/// The start of a buffer, handed to tasks that each write a different part of it.
#[derive(Clone, Copy)]
pub(crate) struct Shared(*mut u8);

// SAFETY: it is only an address; each dereference argues for itself.
unsafe impl Sync for Shared {}

impl Shared {
    pub(crate) fn of<T>(slice: &mut [T]) -> Self {
        Self(slice.as_mut_ptr().cast())
    }

    /// The address of element `index`, with the buffer seen as an array of `T`.
    #[inline(always)]
    pub(crate) fn at<T>(self, index: usize) -> *mut T {
        self.0.cast::<T>().wrapping_add(index)
    }
}
