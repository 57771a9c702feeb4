//! Weights, packed once so that a product reads them as one sequential stream.

use std::io;
use std::sync::{Arc, OnceLock};

use half::bf16;

use crate::buffer::Buffer;
use crate::pool::Pool;
use crate::simd::LANES;
use crate::tile::PANEL;

/// Rows that [`Matrix::pack_all`] asks for at a time.
pub const STRIP_ROWS: usize = LANES;

/// A bf16 matrix with a row for each output, stored as `[row / 32][column / 2][32 rows][2 columns]` and padded with
/// zeros to multiples of 32 both ways.
pub struct Matrix {
    buffer: Arc<Buffer>,
    /// In pairs.
    start: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

/// Pairs of bf16 in a panel.
fn panel_len(columns: usize) -> usize {
    columns.next_multiple_of(PANEL) / 2 * PANEL
}

impl Matrix {
    /// Packs matrices of the given `(rows, columns)`, back to back in one allocation: give them in the order of use.
    ///
    /// `read(matrix, strip, into)` fills `into` with that matrix's rows from `strip × STRIP_ROWS` on, row by row.
    pub fn pack_all(
        pool: &mut Pool,
        shapes: &[(usize, usize)],
        read: impl Fn(usize, usize, &mut [bf16]) -> io::Result<()> + Sync,
    ) -> io::Result<Vec<Self>> {
        let (mut starts, mut panels, mut len) = (Vec::new(), Vec::new(), 0);
        for (matrix, &(rows, columns)) in shapes.iter().enumerate() {
            assert!(columns > 0, "a matrix needs columns");
            starts.push(len);
            for panel in 0..rows.div_ceil(PANEL) {
                panels.push((matrix, panel, len));
                len += panel_len(columns);
            }
        }
        let mut buffer = Buffer::zeroed(len * size_of::<u32>())?;
        let (shared, failure) = (buffer.share(), OnceLock::new());
        pool.run(panels.len(), &|task| {
            let (matrix, panel, start) = panels[task];
            let (rows, columns) = shapes[matrix];
            // SAFETY: the panels are disjoint and together make up the buffer.
            let packed = unsafe { std::slice::from_raw_parts_mut(shared.at(start), panel_len(columns)) };
            let mut source = vec![bf16::ZERO; PANEL.min(rows - panel * PANEL) * columns];
            let mut strips = source.chunks_mut(STRIP_ROWS * columns).enumerate();
            match strips.try_for_each(|(half, strip)| read(matrix, 2 * panel + half, strip)) {
                Ok(()) => pack_panel(&source, columns, packed),
                Err(error) => drop(failure.set(error)),
            }
        });
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        let buffer = Arc::new(buffer);
        let matrix = |(&(rows, columns), start)| Self { buffer: Arc::clone(&buffer), start, rows, columns };
        Ok(shapes.iter().zip(starts).map(matrix).collect())
    }

    pub(crate) fn panel(&self, panel: usize) -> &[u32] {
        let len = panel_len(self.columns);
        &self.buffer.as_slice()[self.start + panel * len..][..len]
    }

    /// Widens one row, as an embedding lookup does.
    pub fn read_row(&self, row: usize, into: &mut [f32]) {
        assert!(row < self.rows && into.len() == self.columns);
        let panel: &[[[bf16; 2]; PANEL]] = bytemuck::cast_slice(self.panel(row / PANEL));
        for (into, pairs) in into.chunks_mut(2).zip(panel) {
            into.iter_mut().zip(pairs[row % PANEL]).for_each(|(into, weight)| *into = weight.to_f32());
        }
    }
}

fn pack_panel(source: &[bf16], columns: usize, packed: &mut [u32]) {
    let packed: &mut [[[bf16; 2]; PANEL]] = bytemuck::cast_slice_mut(packed);
    for (row, source) in source.chunks(columns).take(PANEL).enumerate() {
        let (pairs, odd) = source.as_chunks::<2>();
        for (packed, pair) in packed.iter_mut().zip(pairs) {
            packed[row] = *pair;
        }
        if let [last] = odd {
            packed[pairs.len()][row][0] = *last;
        }
    }
}
