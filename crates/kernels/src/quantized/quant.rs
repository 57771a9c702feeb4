//! The quantized forms of weights, and how they lie in memory.
//!
//! A row is a series of *units*, each some 32-bit words and one or two 16-bit fields. A strip keeps the same word or
//! field of its 16 rows side by side, as a vector. A panel is, for each block of columns and then each of its two
//! strips, the words of the block's units followed by their fields.

use std::io;
use std::ops::Range;

use half::f16;

use super::{BLOCK, Grid, ROTATION, read_row, repeated};
use crate::Isa;
use crate::bytes::Step;
use crate::simd::LANES;

/// A 16-bit field of each row of a strip.
pub(super) type Field = [u16; LANES];

/// A quantized form of weights. Those that start with `Int` are kvloom's own: groups of 64, turned by the Hadamard
/// matrix, with a bf16 scale. The others are GGUF's, and keep every bit of a file's values. Of kvloom's own, the
/// finer is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quant {
    Int4,
    Int5,
    Int6,
    Int8,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub(super) columns: usize,
    pub(super) words: usize,
    pub(super) fields: usize,
}

impl Quant {
    #[inline(always)]
    pub(super) const fn unit(self) -> Unit {
        let (columns, words, fields) = match self {
            Self::Int4 => (ROTATION, 8, 1),
            Self::Int5 => (ROTATION, 10, 1),
            Self::Int6 => (ROTATION, 12, 1),
            Self::Int8 => (ROTATION, 16, 1),
            Self::Q4_0 | Self::Iq4Nl | Self::Mxfp4 => (32, 4, 1),
            Self::Q4_1 => (32, 4, 2),
            Self::Q5_0 => (32, 5, 1),
            Self::Q5_1 => (32, 5, 2),
            Self::Q8_0 => (32, 8, 1),
            Self::Q4K => (256, 35, 2),
            Self::Q5K => (256, 43, 2),
            Self::Q6K => (256, 52, 1),
            Self::Iq4Xs => (256, 33, 2),
        };
        Unit { columns, words, fields }
    }

    #[inline(always)]
    pub(super) const fn grid(self) -> Grid {
        match self {
            Self::Int4 | Self::Int5 | Self::Int6 => Grid::Rotated6,
            Self::Int8 => Grid::Rotated8,
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q4K | Self::Q5K | Self::Mxfp4 => Grid::Plain5,
            Self::Q6K => Grid::Plain6,
            Self::Q8_0 | Self::Iq4Nl | Self::Iq4Xs => Grid::Plain8,
        }
    }

    /// Whether its words are codes as they stand.
    #[inline(always)]
    pub(super) const fn stores_codes(self) -> bool {
        matches!(self, Self::Int8 | Self::Q8_0)
    }

    #[inline(always)]
    pub(super) const fn has_offsets(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K)
    }

    /// Whether it is one of kvloom's own, which are made from floats.
    pub fn is_rotated(self) -> bool {
        self.grid() >= Grid::Rotated6
    }

    /// The memory that a row takes.
    #[inline(always)]
    pub const fn row_bytes(self, columns: usize) -> usize {
        let unit = self.unit();
        columns.div_ceil(unit.columns) * (4 * unit.words + 2 * unit.fields)
    }

    /// The length of a row in a GGUF file.
    pub const fn file_row_bytes(self, columns: usize) -> usize {
        // Its scale is one byte there.
        self.row_bytes(columns) - if matches!(self, Self::Mxfp4) { columns / self.unit().columns } else { 0 }
    }

    /// The values of `rows`, which are as a GGUF file has them.
    pub fn widen(self, rows: &[u8], columns: usize) -> io::Result<Vec<f32>> {
        let (isa, row_bytes) = (Isa::best(), self.file_row_bytes(columns));
        let (mut floats, mut panel) =
            (vec![0.0; rows.len() / row_bytes * columns], vec![0_u32; 8 * self.row_bytes(columns)]);
        let panel = bytemuck::cast_slice_mut(&mut panel);
        for (rows, floats) in rows.chunks(LANES * row_bytes).zip(floats.chunks_mut(LANES * columns)) {
            Self::interleave([self; 2], 0, rows, columns, panel)?;
            floats.chunks_mut(columns).enumerate().for_each(|(row, into)| read_row(isa, [self; 2], panel, row, into));
        }
        Ok(floats)
    }

    /// The words and the fields in one block of a strip.
    #[inline(always)]
    pub(super) fn split(self, stored: &[u8], columns: usize) -> (&[Step], &[Field]) {
        let (words, fields) = stored.split_at(self.word_bytes(columns));
        (bytemuck::cast_slice(words), bytemuck::cast_slice(fields))
    }

    #[inline(always)]
    pub(super) fn split_mut(self, stored: &mut [u8], columns: usize) -> (&mut [Step], &mut [Field]) {
        let (words, fields) = stored.split_at_mut(self.word_bytes(columns));
        (bytemuck::cast_slice_mut(words), bytemuck::cast_slice_mut(fields))
    }

    #[inline(always)]
    fn word_bytes(self, columns: usize) -> usize {
        columns.div_ceil(self.unit().columns) * self.unit().words * size_of::<Step>()
    }

    /// Makes `rows`, which are as a GGUF file has them, strip `strip` of a panel. Refuses a scale that is not finite.
    pub(crate) fn interleave(
        quants: [Self; 2],
        strip: usize,
        rows: &[u8],
        columns: usize,
        panel: &mut [u8],
    ) -> io::Result<()> {
        let (quant, mut finite) = (quants[strip], true);
        let (unit, row_bytes) = (quant.unit(), quant.file_row_bytes(columns));
        let unit_bytes = quant.file_row_bytes(unit.columns);
        // Wide codes get the bias of their grid now, so that they need no unpacking.
        let bias = if quant == Self::Q8_0 { repeated(Grid::Plain8.bias()) } else { 0 };
        for block in blocks(quants, columns) {
            let (words, fields) = quant.split_mut(&mut panel[block.strips[strip].clone()], block.columns.len());
            let units = words.chunks_exact_mut(unit.words).zip(fields.chunks_exact_mut(unit.fields));
            for (index, (words, fields)) in (block.columns.start / unit.columns..).zip(units) {
                for (lane, row) in (0..LANES).zip(rows.chunks_exact(row_bytes)) {
                    let stored = &row[index * unit_bytes..][..unit_bytes];
                    let (head, body) = match quant {
                        Self::Q6K => (&stored[4 * unit.words..], stored),
                        _ => stored.split_at(unit_bytes - 4 * unit.words),
                    };
                    for (word, &bytes) in words.iter_mut().zip(body.as_chunks().0) {
                        word[lane] = u32::from_le_bytes(bytes) ^ bias;
                    }
                    for (field, &bytes) in fields.iter_mut().zip(head.as_chunks().0) {
                        field[lane] = u16::from_le_bytes(bytes);
                    }
                    if let [exponent] = *head {
                        // The bf16 of half the power of two, since the codes stand for twice their values.
                        fields[0][lane] = u16::from(exponent.saturating_sub(1)) << 7;
                    }
                }
                let scales = if quant == Self::Mxfp4 { 0 } else { 1 + usize::from(quant.has_offsets()) };
                finite &=
                    fields[..scales].as_flattened().iter().fold(true, |all, &x| all & f16::from_bits(x).is_finite());
            }
        }
        if finite { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidData, "a block's scale is not finite")) }
    }
}

/// Some columns of a panel, and where in it each strip has them.
pub(super) struct Block {
    pub(super) columns: Range<usize>,
    pub(super) strips: [Range<usize>; 2],
}

#[inline(always)]
pub(super) fn blocks(quants: [Quant; 2], columns: usize) -> impl Iterator<Item = Block> {
    let whole = quants.map(|quant| LANES * quant.row_bytes(BLOCK));
    (0..columns.div_ceil(BLOCK)).map(move |block| {
        let columns = block * BLOCK..columns.min((block + 1) * BLOCK);
        let [first, second] =
            if columns.len() == BLOCK { whole } else { quants.map(|quant| LANES * quant.row_bytes(columns.len())) };
        let start = block * (whole[0] + whole[1]);
        Block { columns, strips: [start..start + first, start + first..start + first + second] }
    })
}
