//! Layers that sum up a sequence's whole prefix in a state of fixed size.
//!
//! A state is f32, and takes one token at a time with the same operations in prefill and in decode. So it has the same
//! bits however the sequence was cut, and a snapshot of it is a plain copy.

mod convolution;
mod scan;

use std::io;
use std::ops::Range;

pub use self::convolution::{Convolution, ConvolutionOutput};
pub use self::scan::{Scan, ScanRule, ScanShape};
use crate::arena::{Arena, Growth, MEMORY_PAGE, NotFinite};
use crate::buffer::HUGE_PAGE;

/// Consecutive tokens of one sequence, and where its state comes from and goes.
///
/// No run may name a block that another run of its batch writes.
#[derive(Clone, Debug)]
pub struct Run {
    /// The tokens' rows in the batch.
    pub rows: Range<usize>,
    /// The block with the state before the first row, or `None` at the start of a sequence.
    pub from: Option<u32>,
    /// The block that gets the state after the last row.
    pub to: u32,
    /// Ascending: rows of the batch, each with another block that gets the state before that row.
    pub snapshots: Vec<(usize, u32)>,
}

/// Blocks that each hold the state of all a model's recurrent layers. Clones share the storage.
#[derive(Clone)]
pub struct StateCache {
    arena: Arena,
    floats: usize,
}

impl StateCache {
    /// The memory that a block of `floats` takes.
    pub fn block_bytes(floats: usize) -> usize {
        let bytes = floats * size_of::<f32>();
        // Writing a large block for the first time is several times faster on huge pages, which is worth some padding.
        let huge = bytes.next_multiple_of(HUGE_PAGE);
        if huge - bytes <= bytes / 16 { huge } else { bytes.next_multiple_of(MEMORY_PAGE) }
    }

    pub fn new(floats: usize, blocks: usize) -> io::Result<Self> {
        assert!(floats.is_multiple_of(crate::LANES));
        Ok(Self { arena: Arena::new(blocks, Self::block_bytes(floats), Growth::GrowsAndShrinks)?, floats })
    }

    /// A block without the padding that follows it in memory.
    pub fn content_bytes(&self) -> usize {
        self.floats * size_of::<f32>()
    }

    pub fn read_block(&self, block: u32, into: &mut [u8]) {
        self.arena.read(block, self.content_bytes(), into);
    }

    /// The reverse of [`Self::read_block`]. A refusal leaves the block as it was.
    pub fn write_block(&self, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        if from.as_chunks().0.iter().fold(false, |found, &bits| found | !f32::from_le_bytes(bits).is_finite()) {
            return Err(NotFinite);
        }
        self.arena.write(block, self.content_bytes(), from);
        Ok(())
    }

    /// Gives a block's memory back to the system.
    pub fn discard(&self, block: u32) {
        self.arena.discard(block);
    }

    /// Takes one `part` of a state through a run. `step` updates it with some consecutive rows.
    ///
    /// # Safety
    /// Nothing else may use that part of the blocks that the run writes, or write that part of its first block.
    unsafe fn advance(&self, run: &Run, part: Range<usize>, mut step: impl FnMut(&mut [f32], Range<usize>)) {
        assert!(part.end <= self.floats, "no such part of the state");
        let start = |block| self.arena.start::<f32>(block).wrapping_add(part.start);
        // SAFETY: the part lies within each block, different blocks do not overlap, and the caller promised the rest.
        unsafe {
            let state = std::slice::from_raw_parts_mut(start(run.to), part.len());
            match run.from {
                None => state.fill(0.0),
                Some(from) if from == run.to => {}
                Some(from) => state.copy_from_slice(std::slice::from_raw_parts(start(from), part.len())),
            }
            let mut row = run.rows.start;
            for &(end, block) in &run.snapshots {
                assert!(block != run.to && (row..=run.rows.end).contains(&end), "a snapshot is out of place");
                step(state, row..end);
                std::slice::from_raw_parts_mut(start(block), part.len()).copy_from_slice(state);
                row = end;
            }
            step(state, row..run.rows.end);
        }
    }
}

/// The row after the last run.
fn row_count(runs: &[Run]) -> usize {
    assert!(runs.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start), "runs overlap");
    runs.last().map_or(0, |run| run.rows.end)
}
