//! Weights, packed once so that a product reads them as one sequential stream.

use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};
use memmap2::MmapRaw;

use crate::Isa;
use crate::quantized::{Grid, Quant, read_row};
use crate::simd::LANES;
use crate::tile::PANEL;

/// The rows in a strip. Two strips make a panel.
pub const STRIP_ROWS: usize = LANES;

/// How the weights of a panel are held and multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `[column / 2][32 rows][2 columns]`, to a multiple of 32 columns.
    Bf16,
    /// `[column / 2][2 strips][2 columns][16 rows]`, likewise.
    F16,
    /// For each strip. Both are kvloom's own, or both GGUF's.
    Quantized([Quant; 2]),
}

impl From<Quant> for Format {
    fn from(quant: Quant) -> Self {
        Self::Quantized([quant; 2])
    }
}

impl Format {
    pub(crate) fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Bf16 | Self::F16 => columns.next_multiple_of(PANEL) * PANEL * size_of::<u16>(),
            Self::Quantized(quants) => quants.iter().map(|quant| STRIP_ROWS * quant.row_bytes(columns)).sum(),
        }
    }

    /// Where a panel of floats has an element.
    pub(crate) fn place(self, row: usize, column: usize) -> usize {
        let within = match self {
            Self::F16 => row / STRIP_ROWS * PANEL + column % 2 * STRIP_ROWS + row % STRIP_ROWS,
            _ => 2 * row + column % 2,
        };
        column / 2 * 2 * PANEL + within
    }
}

/// Consecutive panels of one format.
pub(crate) struct Run {
    pub(crate) first_panel: usize,
    pub(crate) format: Format,
    pub(crate) panel_bytes: usize,
    /// In bytes from the start of the matrix.
    pub(crate) start: usize,
}

/// A matrix with a row for each output, in panels of 32 rows, padded with zeros.
pub struct Matrix {
    pub(crate) segment: Arc<MmapRaw>,
    pub(crate) bytes: Range<usize>,
    pub(crate) runs: Vec<Run>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// What each panel adds to its products.
    pub(crate) bias: Option<Vec<[[f32; LANES]; 2]>>,
    /// What every product is multiplied by, after its bias.
    pub(crate) scale: f32,
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Has each row's product get its element of `bias`.
    pub fn with_bias(mut self, bias: &[f32]) -> Self {
        assert_eq!(bias.len(), self.rows);
        let panels = self.bias.insert(vec![[[0.0; LANES]; 2]; self.rows.div_ceil(PANEL)]);
        panels.as_flattened_mut().as_flattened_mut()[..bias.len()].copy_from_slice(bias);
        self
    }

    /// Has every product multiplied by `scale`, after its bias. [`Self::read_row`] applies neither.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The packed weights, which are the same on every instruction set.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are in the segment, and nothing writes them once the matrix exists.
        unsafe { std::slice::from_raw_parts(self.segment.as_ptr().add(self.bytes.start), self.bytes.len()) }
    }

    /// A panel's format, and where it is among [`Self::bytes`].
    pub(crate) fn locate(&self, panel: usize) -> (Format, Range<usize>) {
        let run = &self.runs[self.runs.partition_point(|run| run.first_panel <= panel) - 1];
        let start = run.start + (panel - run.first_panel) * run.panel_bytes;
        (run.format, start..start + run.panel_bytes)
    }

    pub(crate) fn panel(&self, panel: usize) -> (Format, &[u8]) {
        let (format, bytes) = self.locate(panel);
        (format, &self.bytes()[bytes])
    }

    /// Whether any panel needs the activations on this grid.
    pub(crate) fn uses(&self, grid: Grid) -> bool {
        self.runs.iter().any(|run| matches!(run.format, Format::Quantized(quants) if Grid::of(quants) == grid))
    }

    /// Widens one row, as an embedding lookup does.
    pub fn read_row(&self, isa: Isa, row: usize, into: &mut [f32]) {
        assert!(row < self.rows && into.len() == self.columns);
        let ((format, panel), row) = (self.panel(row / PANEL), row % PANEL);
        let (elements, columns): (&[u16], _) = (bytemuck::cast_slice(panel), 0..into.len());
        let stored = columns.map(|column| elements[format.place(row, column)]);
        match format {
            Format::Bf16 => into.iter_mut().zip(stored).for_each(|(into, bits)| *into = bf16::from_bits(bits).to_f32()),
            Format::F16 => into.iter_mut().zip(stored).for_each(|(into, bits)| *into = f16::from_bits(bits).to_f32()),
            Format::Quantized(quants) => read_row(isa, quants, panel, row, into),
        }
    }
}
