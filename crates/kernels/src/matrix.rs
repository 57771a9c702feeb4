//! Weights, packed once so that a product reads them as one sequential stream.

use std::io;
use std::sync::{Arc, OnceLock};

use half::bf16;

use crate::buffer::Buffer;
use crate::int8::{BLOCK, PackPanel, ReadRow, RightBlock};
use crate::simd::LANES;
use crate::tile::PANEL;
use crate::{Cpu, Isa};

/// Rows that [`Matrix::pack_all`] asks for at a time.
pub const STRIP_ROWS: usize = LANES;

/// How weights are held and multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    Bf16,
    Int8,
}

impl Precision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }

    fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Bf16 => columns.next_multiple_of(PANEL) * PANEL * size_of::<bf16>(),
            Self::Int8 => columns.div_ceil(BLOCK) * size_of::<RightBlock>(),
        }
    }
}

/// A matrix with a row for each output, in panels of 32 rows, padded with zeros. A panel of bf16 is
/// `[column / 2][32 rows][2 columns]`, to a multiple of 32 columns.
pub struct Matrix {
    buffer: Arc<Buffer>,
    /// In bytes.
    start: usize,
    pub(crate) precision: Precision,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Matrix {
    /// Packs matrices of the given `(rows, columns)`, back to back in one allocation: give them in the order of use.
    ///
    /// `read(matrix, strip, into)` fills `into` with that matrix's rows from `strip × STRIP_ROWS` on, row by row.
    pub fn pack_all(
        Cpu { isa, pool, .. }: &mut Cpu,
        precision: Precision,
        shapes: &[(usize, usize)],
        read: impl Fn(usize, usize, &mut [bf16]) -> io::Result<()> + Sync,
    ) -> io::Result<Vec<Self>> {
        let (mut starts, mut panels, mut len) = (Vec::new(), Vec::new(), 0);
        for (matrix, &(rows, columns)) in shapes.iter().enumerate() {
            assert!(columns > 0, "a matrix needs columns");
            starts.push(len);
            for panel in 0..rows.div_ceil(PANEL) {
                panels.push((matrix, panel, len));
                len += precision.panel_bytes(columns);
            }
        }
        let mut buffer = Buffer::zeroed(len)?;
        let (shared, failure) = (buffer.share(), OnceLock::new());
        pool.run(panels.len(), &|task| {
            let (matrix, panel, start) = panels[task];
            let (rows, columns) = shapes[matrix];
            // SAFETY: the panels are disjoint and together make up the buffer.
            let packed =
                unsafe { std::slice::from_raw_parts_mut(shared.at::<u8>(start), precision.panel_bytes(columns)) };
            let mut source = vec![bf16::ZERO; PANEL.min(rows - panel * PANEL) * columns];
            let mut strips = source.chunks_mut(STRIP_ROWS * columns).enumerate();
            match strips.try_for_each(|(half, strip)| read(matrix, 2 * panel + half, strip)) {
                Ok(()) if precision == Precision::Bf16 => pack_panel(&source, columns, packed),
                Ok(()) => isa.run(PackPanel { source: &source, columns, into: bytemuck::cast_slice_mut(packed) }),
                Err(error) => drop(failure.set(error)),
            }
        });
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        let buffer = Arc::new(buffer);
        let matrix = |(&(rows, columns), start)| Self { buffer: Arc::clone(&buffer), start, precision, rows, columns };
        Ok(shapes.iter().zip(starts).map(matrix).collect())
    }

    pub(crate) fn panel<T: bytemuck::Pod>(&self, panel: usize) -> &[T] {
        let len = self.precision.panel_bytes(self.columns);
        bytemuck::cast_slice(&self.buffer.as_slice::<u8>()[self.start + panel * len..][..len])
    }

    /// Widens one row, as an embedding lookup does.
    pub fn read_row(&self, isa: Isa, row: usize, into: &mut [f32]) {
        assert!(row < self.rows && into.len() == self.columns);
        if self.precision == Precision::Int8 {
            return isa.run(ReadRow { panel: self.panel(row / PANEL), row: row % PANEL, into });
        }
        let panel: &[[[bf16; 2]; PANEL]] = self.panel(row / PANEL);
        for (into, pairs) in into.chunks_mut(2).zip(panel) {
            into.iter_mut().zip(pairs[row % PANEL]).for_each(|(into, weight)| *into = weight.to_f32());
        }
    }
}

fn pack_panel(source: &[bf16], columns: usize, packed: &mut [u8]) {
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
