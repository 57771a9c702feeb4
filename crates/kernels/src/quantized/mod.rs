//! Products with quantized weights, in 8-bit integers.
//!
//! Every [`Quant`] stands for `scale × (code − bias) + offset`, with a scale and perhaps an offset for each *group* of
//! columns. So one kernel multiplies them all: a *block* of a panel is unpacked into codes of a byte each in the
//! nearest cache, and then meets all the rows of a band. The activations are rounded to bytes with a scale for each
//! group too. Within a group the sum is an exact integer, and the groups are added in order. So a lone row, whose
//! codes never leave the registers, gets the same bits.

mod convert;
mod decode;
mod inputs;
mod product;
mod quant;
mod stream;
mod unpack;

pub(crate) use self::convert::Convert;
pub(crate) use self::inputs::Inputs;
pub(crate) use self::product::{BAND_ROWS, with_product};
pub use self::quant::Quant;
pub(crate) use self::unpack::read_row;
use crate::simd::LANES;

/// The columns that are unpacked at a time.
const BLOCK: usize = 256;
const MOST_GROUPS: usize = BLOCK / Grid::Plain8.group();
/// The columns that the Hadamard matrix turns together.
const ROTATION: usize = 4 * LANES;
/// What a code of [`Quant::Int4`] stands for. Lloyd's algorithm fitted them to groups of normal values, each under its
/// best scale. They leave 18% less squared error than even steps.
const INT4_LEVELS: [i8; 16] = [-32, -24, -19, -15, -11, -8, -5, -2, 1, 3, 6, 9, 12, 16, 20, 26];

/// The form in which unpacked weights meet activations. The number is the bits of a code. Of the plain ones, each can
/// also hold what an earlier one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Grid {
    Plain5,
    Plain6,
    Plain8,
    /// Both sides are turned by the Hadamard matrix.
    Rotated6,
    Rotated8,
}

impl Grid {
    pub(crate) const ALL: [Self; 5] = [Self::Plain5, Self::Plain6, Self::Plain8, Self::Rotated6, Self::Rotated8];

    /// That of a panel with these strips.
    pub(crate) fn of([first, second]: [Quant; 2]) -> Self {
        assert!(first.is_rotated() == second.is_rotated(), "a panel is rotated as a whole or not at all");
        first.grid().max(second.grid())
    }

    /// The columns in a group. Fine weights get short ones, or the activations would be the coarser side.
    const fn group(self) -> usize {
        match self {
            Self::Plain5 => 32,
            Self::Plain6 | Self::Plain8 => 16,
            Self::Rotated6 | Self::Rotated8 => ROTATION,
        }
    }

    /// The groups that cover this many columns.
    #[inline(always)]
    const fn groups(self, columns: usize) -> usize {
        (columns + self.group() - 1) >> self.group().ilog2()
    }

    /// Whether codes reach 64.
    const fn is_wide(self) -> bool {
        self.bias() > 32
    }

    const fn bias(self) -> u8 {
        match self {
            Self::Plain5 => 16,
            Self::Plain6 | Self::Rotated6 => 32,
            Self::Plain8 | Self::Rotated8 => 128,
        }
    }
}

/// A word with `byte` in each of its bytes.
const fn repeated(byte: u8) -> u32 {
    u32::from_le_bytes([byte; 4])
}
