//! The memory in which a body's pieces are joined.

use std::io;

use memmap2::MmapMut;

/// A longer body is kept in pages of its own. An allocator keeps freed blocks of such sizes for the thread that used
/// them, so bodies that grow and are dropped on many threads would hold several times their budget.
const HEAP_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) enum Storage {
    Heap(Vec<u8>),
    /// With the number of bytes in use. Pages beyond those take no memory.
    Mapped(MmapMut, usize),
}

impl Storage {
    /// Appends `piece`. The capacity grows eightfold towards the body's `declared` length, since each growth is a copy,
    /// and without one it doubles towards the `limit`.
    pub(super) fn append(&mut self, piece: &[u8], declared: usize, limit: usize) -> io::Result<()> {
        let length = self.as_ref().len() + piece.len();
        let (growth, most) = if length <= declared { (8, declared) } else { (2, limit) };
        let capacity = length.saturating_mul(growth).min(most);
        match self {
            Self::Heap(bytes) if length.max(declared) <= HEAP_BYTES => {
                if length > bytes.capacity() {
                    bytes.reserve_exact(capacity.min(HEAP_BYTES) - bytes.len());
                }
                bytes.extend_from_slice(piece);
            }
            Self::Mapped(pages, used) if length <= pages.len() => {
                pages[*used..length].copy_from_slice(piece);
                *used = length;
            }
            Self::Heap(_) | Self::Mapped(..) => {
                let mut larger = Self::Mapped(MmapMut::map_anon(capacity.max(HEAP_BYTES))?, 0);
                larger.append(self.as_ref(), declared, limit)?;
                *self = larger;
                self.append(piece, declared, limit)?;
            }
        }
        Ok(())
    }
}

impl AsRef<[u8]> for Storage {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(pages, used) => &pages[..*used],
        }
    }
}
