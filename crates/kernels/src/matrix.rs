//! Weights, packed once so that a product reads them as one sequential stream.

use std::io;
use std::sync::{Arc, OnceLock};

use half::bf16;
use memmap2::MmapRaw;

use crate::buffer::Buffer;
use crate::int8::{BLOCK, PackPanel, ReadRow, RightBlock};
use crate::simd::LANES;
use crate::tile::PANEL;
use crate::{Cpu, Isa};

/// Rows that [`Packer::pack`] asks for at a time.
pub const STRIP_ROWS: usize = LANES;
/// The address space that a [`Packer`] takes at a time.
const SEGMENT_BYTES: usize = 256 << 20;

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
    segment: Arc<MmapRaw>,
    /// In bytes.
    start: usize,
    pub(crate) precision: Precision,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// What each panel adds to its products.
    pub(crate) bias: Option<Vec<[[f32; LANES]; 2]>>,
    /// What every product is multiplied by, after its bias.
    pub(crate) scale: f32,
}

/// Packs matrices back to back, so that a forward pass that uses them in the same order reads one stream.
#[derive(Default)]
pub struct Packer {
    segment: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Packer {
    /// `read(strip, into)` fills `into`, which starts as zeros, with the rows from `strip × STRIP_ROWS` on.
    pub fn pack(
        &mut self,
        Cpu { isa, pool, .. }: &mut Cpu,
        precision: Precision,
        (rows, columns): (usize, usize),
        read: impl Fn(usize, &mut [bf16]) -> io::Result<()> + Sync,
    ) -> io::Result<Matrix> {
        assert!(columns > 0, "a matrix needs columns");
        let (panels, panel_bytes) = (rows.div_ceil(PANEL), precision.panel_bytes(columns));
        let (segment, start) = self.allocate(panels * panel_bytes)?;
        let failure = OnceLock::new();
        pool.run(panels, &|panel| {
            // SAFETY: the panels are disjoint, and lie in a part of the segment that no other matrix has.
            let packed = unsafe {
                std::slice::from_raw_parts_mut(segment.as_mut_ptr().add(start + panel * panel_bytes), panel_bytes)
            };
            let mut source = vec![bf16::ZERO; PANEL.min(rows - panel * PANEL) * columns];
            let mut strips = source.chunks_mut(STRIP_ROWS * columns).enumerate();
            match strips.try_for_each(|(half, strip)| read(2 * panel + half, strip)) {
                Ok(()) if precision == Precision::Bf16 => pack_panel(&source, columns, packed),
                Ok(()) => isa.run(PackPanel { source: &source, columns, into: bytemuck::cast_slice_mut(packed) }),
                Err(error) => drop(failure.set(error)),
            }
        });
        failure
            .into_inner()
            .map_or(Ok(Matrix { segment, start, precision, rows, columns, bias: None, scale: 1.0 }), Err)
    }

    fn allocate(&mut self, bytes: usize) -> io::Result<(Arc<MmapRaw>, usize)> {
        let segment = match self.segment.take().filter(|segment| self.used + bytes <= segment.len()) {
            Some(segment) => segment,
            None => {
                self.used = 0;
                Arc::new(Buffer::zeroed(bytes.max(SEGMENT_BYTES))?.into_raw())
            }
        };
        self.used += bytes;
        Ok((Arc::clone(self.segment.insert(segment)), self.used - bytes))
    }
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

    pub(crate) fn panel<T: bytemuck::Pod>(&self, panel: usize) -> &[T] {
        assert!(panel * PANEL < self.rows);
        let len = self.precision.panel_bytes(self.columns);
        // SAFETY: the panel is in the segment, and nothing writes it once the matrix exists.
        let bytes = unsafe { std::slice::from_raw_parts(self.segment.as_ptr().add(self.start + panel * len), len) };
        bytemuck::cast_slice(bytes)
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
