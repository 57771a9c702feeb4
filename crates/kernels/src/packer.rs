//! From rows of weights to a [`Matrix`].

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use half::{bf16, f16};
use memmap2::{MmapOptions, MmapRaw};

use crate::buffer::Buffer;
use crate::matrix::{Format, Matrix, Run, STRIP_ROWS};
use crate::quantized::{Convert, Quant};
use crate::tile::PANEL;
use crate::{Cpu, Isa};

/// The address space that a [`Packer`] takes at a time.
const SEGMENT_BYTES: usize = 256 << 20;
/// Every matrix starts a cache line.
const ALIGNMENT: usize = 64;

/// The rows of one strip, to be filled in. They start as zeros.
pub enum Strip<'a> {
    /// For [`Format::Bf16`] and for kvloom's own quantized forms.
    Bf16(&'a mut [bf16]),
    F16(&'a mut [f16]),
    /// For GGUF's forms, as a file has them.
    Quantized(Quant, &'a mut [u8]),
}

impl Strip<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bf16(floats) => bytemuck::cast_slice(floats),
            Self::F16(floats) => bytemuck::cast_slice(floats),
            Self::Quantized(_, bytes) => bytes,
        }
    }
}

/// Packs matrices back to back, so that a forward pass that uses them in the same order reads one stream.
#[derive(Default)]
pub struct Packer {
    /// Each with the bytes of it that are in use.
    segments: Vec<(Arc<MmapRaw>, Range<usize>)>,
    /// Whether the one segment is a file that has the matrices already.
    stored: bool,
}

impl Packer {
    /// Reads no rows, but maps what another has [`Self::packed`] for the same shapes and formats. `file` has that
    /// from byte `start` on, and must not be changed in place while a matrix lives.
    pub fn stored(file: &File, start: usize) -> io::Result<Self> {
        assert!(start.is_multiple_of(ALIGNMENT));
        let segment = MmapOptions::new().map_raw_read_only(file)?;
        // Only advice: without huge pages everything works, a little slower.
        #[cfg(target_os = "linux")]
        let _ = segment.advise(memmap2::Advice::HugePage);
        Ok(Self { segments: vec![(Arc::new(segment), start..start)], stored: true })
    }

    /// `format` gives that of the panel with these rows. `read(strip, into)` fills `into` with the rows from
    /// `strip × STRIP_ROWS` on.
    pub fn pack(
        &mut self,
        Cpu { isa, pool, .. }: &mut Cpu,
        (rows, columns): (usize, usize),
        format: impl Fn(Range<usize>) -> Format,
        read: impl Fn(usize, Strip<'_>) -> io::Result<()> + Sync,
    ) -> io::Result<Matrix> {
        assert!(columns > 0, "a matrix needs columns");
        let (panels, mut runs, mut len) = (rows.div_ceil(PANEL), Vec::<Run>::new(), 0);
        let rows_of = |panel: usize| panel * PANEL..rows.min((panel + 1) * PANEL);
        for (first_panel, format) in (0..panels).map(|panel| (panel, format(rows_of(panel)))) {
            let panel_bytes = format.panel_bytes(columns);
            if runs.last().is_none_or(|run| run.format != format) {
                runs.push(Run { first_panel, format, panel_bytes, start: len });
            }
            len += panel_bytes;
        }
        let (segment, bytes) = self.allocate(len.next_multiple_of(ALIGNMENT))?;
        let matrix = Matrix { segment, bytes, runs, rows, columns, bias: None, scale: 1.0 };
        let failure = OnceLock::new();
        pool.run(if self.stored { 0 } else { panels }, &|index| {
            let (format, bytes) = matrix.locate(index);
            // SAFETY: the panels are disjoint, and lie in a part of the segment that no other matrix has.
            let packed = unsafe {
                let start = matrix.segment.as_mut_ptr().add(matrix.bytes.start + bytes.start);
                std::slice::from_raw_parts_mut(start, bytes.len())
            };
            let (mut panel, rows) = (Panel { isa: *isa, format, columns, packed }, rows_of(index));
            let mut fill = |first: usize| {
                let strip = first / STRIP_ROWS;
                panel.fill(strip % 2, STRIP_ROWS.min(rows.end - first), |into| read(strip, into))
            };
            if let Err(error) = rows.clone().step_by(STRIP_ROWS).try_for_each(&mut fill) {
                drop(failure.set(error));
            }
        });
        failure.into_inner().map_or(Ok(matrix), Err)
    }

    /// The bytes of all the matrices so far, in order.
    pub fn packed(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: they are in the segment, and nothing writes them once their matrix exists.
        self.segments
            .iter()
            .map(|(segment, used)| unsafe { std::slice::from_raw_parts(segment.as_ptr().add(used.start), used.len()) })
    }

    fn allocate(&mut self, bytes: usize) -> io::Result<(Arc<MmapRaw>, Range<usize>)> {
        if let Some((segment, used)) =
            self.segments.last_mut().filter(|(segment, used)| used.end + bytes <= segment.len())
        {
            used.end += bytes;
            return Ok((Arc::clone(segment), used.end - bytes..used.end));
        }
        if self.stored {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.segments.push((Arc::new(Buffer::zeroed(bytes.max(SEGMENT_BYTES))?.into_raw()), 0..0));
        self.allocate(bytes)
    }
}

/// A panel that is being packed. It starts as zeros.
struct Panel<'a> {
    isa: Isa,
    format: Format,
    columns: usize,
    packed: &'a mut [u8],
}

impl Panel<'_> {
    fn fill(&mut self, strip: usize, rows: usize, read: impl FnOnce(Strip<'_>) -> io::Result<()>) -> io::Result<()> {
        let columns = self.columns;
        match self.format {
            Format::Quantized(quants) if !quants[strip].is_rotated() => {
                let mut stored = vec![0; rows * quants[strip].file_row_bytes(columns)];
                read(Strip::Quantized(quants[strip], &mut stored))?;
                return Quant::interleave(quants, strip, &stored, columns, self.packed);
            }
            Format::F16 => {
                let mut floats = vec![f16::ZERO; rows * columns];
                read(Strip::F16(&mut floats))?;
                self.place_floats(strip, &floats);
            }
            format => {
                let mut floats = vec![bf16::ZERO; rows * columns];
                read(Strip::Bf16(&mut floats))?;
                match format {
                    Format::Quantized(quants) => {
                        self.isa.run(Convert { quants, strip, rows: &floats, columns, panel: self.packed });
                    }
                    _ => self.place_floats(strip, &floats),
                }
            }
        }
        Ok(())
    }

    fn place_floats<T: Pod>(&mut self, strip: usize, floats: &[T]) {
        let steps: &mut [[T; 2 * PANEL]] = bytemuck::cast_slice_mut::<_, T>(self.packed).as_chunks_mut().0;
        for (row, floats) in (strip * STRIP_ROWS..).zip(floats.chunks(self.columns)) {
            let ((pairs, odd), places) = (floats.as_chunks::<2>(), [0, 1].map(|column| self.format.place(row, column)));
            for (step, pair) in steps.iter_mut().zip(pairs) {
                (step[places[0]], step[places[1]]) = (pair[0], pair[1]);
            }
            if let [last] = odd {
                steps[pairs.len()][places[0]] = *last;
            }
        }
    }
}
