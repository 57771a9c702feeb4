//! How the rows of a packed matrix are gathered from a checkpoint's tensors.

use std::io;

use kvloom_kernels::{LANES, STRIP_ROWS, bf16};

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

    /// Fills `into`, which starts as zeros, with whole rows from `row` on.
    pub(super) fn read(&self, row: usize, into: &mut [bf16]) -> io::Result<()> {
        let Some(dim) = self.column_heads else { return self.read_unpadded(row, into) };
        let width = dim.next_multiple_of(LANES);
        let mut heads = vec![bf16::ZERO; into.len() / width * dim];
        self.read_unpadded(row, &mut heads)?;
        into.chunks_mut(width).zip(heads.chunks(dim)).for_each(|(into, head)| into[..dim].copy_from_slice(head));
        Ok(())
    }

    fn read_unpadded(&self, row: usize, into: &mut [bf16]) -> io::Result<()> {
        let columns = self.slabs[0].1.columns;
        let end = row + into.len() / columns;
        let before = self.slabs.partition_point(|(first, slab)| first + slab.rows <= row);
        for (first, slab) in self.slabs[before..].iter().take_while(|(first, _)| *first < end) {
            let (start, end) = (row.max(*first), end.min(first + slab.rows));
            slab.read(start - first, &mut into[(start - row) * columns..(end - row) * columns])?;
        }
        Ok(())
    }
}

/// Pads each head of `head_dim` channels as [`Stack::heads`] does. Each channel has `per_channel` of `values`.
pub(super) fn pad_heads(values: &[f32], head_dim: usize, per_channel: usize) -> Vec<f32> {
    let padding = vec![0.0; (head_dim.next_multiple_of(LANES) - head_dim) * per_channel];
    values.chunks(head_dim * per_channel).flat_map(|head| head.iter().chain(&padding)).copied().collect()
}
