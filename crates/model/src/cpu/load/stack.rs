//! How the rows of a packed matrix are gathered from a checkpoint's tensors.

use std::io;
use std::ops::Range;

use bytemuck::Pod;
use kvloom_kernels::{Format, LANES, Quant, STRIP_ROWS, Strip};

use crate::checkpoint::Slab;

/// Slabs one below another, with rows of zeros between them wherever the kernels need whole vectors.
#[derive(Default)]
pub(super) struct Stack {
    /// Each with its first row.
    slabs: Vec<(usize, Slab)>,
    rows: usize,
    /// The columns come in heads of this size, each of which is padded.
    column_heads: Option<usize>,
}

impl From<Slab> for Stack {
    fn from(slab: Slab) -> Self {
        Self::default().then(slab)
    }
}

impl Stack {
    /// A strip of each in turn, as [`kvloom_kernels::Output::Gated`] takes them.
    pub(super) fn gate_up(gate: &Slab, up: &Slab) -> Self {
        let strips = gate.chunks(STRIP_ROWS).zip(up.chunks(STRIP_ROWS));
        strips.fold(Self::default(), |stack, (gate, up)| stack.padded(gate).padded(up))
    }

    /// For a product whose input is padded heads of `head_dim`.
    pub(super) fn after_heads(slab: Slab, head_dim: usize) -> Self {
        Self { column_heads: Some(head_dim).filter(|dim| !dim.is_multiple_of(LANES)), ..slab.into() }
    }

    pub(super) fn then(mut self, slab: Slab) -> Self {
        self.rows += slab.rows;
        self.slabs.push((self.rows - slab.rows, slab));
        self
    }

    /// Adds a slab, and zeros up to a whole number of vectors.
    pub(super) fn padded(self, slab: Slab) -> Self {
        let stack = self.then(slab);
        Self { rows: stack.rows.next_multiple_of(LANES), ..stack }
    }

    /// Adds a slab's heads, each padded.
    pub(super) fn heads(self, slab: &Slab, head_dim: usize) -> Self {
        slab.chunks(head_dim).fold(self, Self::padded)
    }

    pub(super) fn shape(&self) -> (usize, usize) {
        let columns = self.slabs[0].1.columns;
        (self.rows, self.column_heads.map_or(columns, |dim| columns / dim * dim.next_multiple_of(LANES)))
    }

    /// A bias for each row, if any slab has one.
    pub(super) fn bias(&self) -> Option<Vec<f32>> {
        let mut biases = None;
        for (first, slab) in &self.slabs {
            for (row, bias) in (0..slab.rows).map_while(|row| Some((first + row, slab.bias(row)?))) {
                biases.get_or_insert_with(|| vec![0.0; self.rows])[row] = bias;
            }
        }
        biases
    }

    /// The format of the panel with these rows. Where GGUF's forms cannot be kept, f16 holds their values all but exactly.
    pub(super) fn format(&self, rows: Range<usize>) -> Format {
        let middle = rows.end.min(rows.start + STRIP_ROWS);
        let formats = || self.within(rows.clone()).map(|(_, slab)| slab.format);
        match (
            self.quant(rows.start..middle),
            self.quant(if middle < rows.end { middle..rows.end } else { rows.clone() }),
        ) {
            (Some(first), Some(second)) if first.is_rotated() == second.is_rotated() => {
                Format::Quantized([first, second])
            }
            _ if formats().all(|format| format == Format::Bf16) => Format::Bf16,
            _ => Format::F16,
        }
    }

    /// The quantized form that can hold a strip with these rows.
    fn quant(&self, rows: Range<usize>) -> Option<Quant> {
        let quants = self.within(rows).map(|(_, slab)| match slab.format {
            Format::Quantized([quant, _]) if quant.is_rotated() || self.column_heads.is_none() => Some(quant),
            _ => None,
        });
        let join =
            |one: Quant, other: Quant| (one == other || one.is_rotated() && other.is_rotated()).then(|| one.max(other));
        quants.reduce(|one, other| join(one?, other?))?
    }

    /// The slabs that have any of these rows, each with its first row.
    fn within(&self, rows: Range<usize>) -> impl Iterator<Item = &(usize, Slab)> {
        let before = self.slabs.partition_point(|(first, slab)| first + slab.rows <= rows.start);
        self.slabs[before..].iter().take_while(move |(first, _)| *first < rows.end)
    }

    /// Fills `into`, which starts as zeros, with whole rows from `row` on.
    pub(super) fn read(&self, row: usize, into: &mut Strip<'_>) -> io::Result<()> {
        match into {
            Strip::Bf16(into) => self.read_floats(row, into, |into| Strip::Bf16(into)),
            Strip::F16(into) => self.read_floats(row, into, |into| Strip::F16(into)),
            &mut Strip::Quantized(quant, ref mut into) => {
                self.read_unpadded(row, into, quant.file_row_bytes(self.shape().1), |into| {
                    Strip::Quantized(quant, into)
                })
            }
        }
    }

    fn read_floats<T: Pod>(&self, row: usize, into: &mut [T], strip: fn(&mut [T]) -> Strip<'_>) -> io::Result<()> {
        let columns = self.slabs[0].1.columns;
        let Some(dim) = self.column_heads else { return self.read_unpadded(row, into, columns, strip) };
        let width = dim.next_multiple_of(LANES);
        let mut heads = vec![T::zeroed(); into.len() / width * dim];
        self.read_unpadded(row, &mut heads, columns, strip)?;
        into.chunks_mut(width).zip(heads.chunks(dim)).for_each(|(into, head)| into[..dim].copy_from_slice(head));
        Ok(())
    }

    /// A row of `into` is `width` long.
    fn read_unpadded<T>(
        &self,
        row: usize,
        into: &mut [T],
        width: usize,
        strip: impl Fn(&mut [T]) -> Strip<'_>,
    ) -> io::Result<()> {
        let end = row + into.len() / width;
        for (first, slab) in self.within(row..end) {
            let (start, end) = (row.max(*first), end.min(first + slab.rows));
            slab.read(start - first, strip(&mut into[(start - row) * width..(end - row) * width]))?;
        }
        Ok(())
    }
}

/// Pads each head of `head_dim` channels as [`Stack::heads`] does. Each channel has `per_channel` of `values`.
pub(super) fn pad_heads(values: &[f32], head_dim: usize, per_channel: usize) -> Vec<f32> {
    let padding = vec![0.0; (head_dim.next_multiple_of(LANES) - head_dim) * per_channel];
    values.chunks(head_dim * per_channel).flat_map(|head| head.iter().chain(&padding)).copied().collect()
}
