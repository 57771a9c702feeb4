//! What a header says of a tensor.

use std::io::Read;

use crate::reader::Reader;
use crate::{Fault, invalid};

const MAX_DIMENSIONS: u32 = 4;

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorType(pub u32);

/// The number, name, elements in a block and bytes in a block of each type.
const TYPES: [(u32, &str, u64, u64); 32] = [
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (43, "F8_E4M3", 1, 1),
];

impl TensorType {
    /// As llama.cpp writes it.
    pub fn name(self) -> String {
        let known = TYPES.iter().find(|known| known.0 == self.0);
        known.map_or_else(|| format!("type {}", self.0), |known| known.1.into())
    }

    /// The elements and the bytes in a block, if the type is known.
    fn block(self) -> Option<(u64, u64)> {
        TYPES.iter().find(|known| known.0 == self.0).map(|known| (known.2, known.3))
    }
}

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The outermost dimension first, as in PyTorch. No side is 0.
    pub shape: Vec<usize>,
    pub kind: TensorType,
    /// From the start of the file.
    pub offset: u64,
    /// It lies within the file. 0 if the type is not known.
    pub bytes: u64,
}

impl Tensor {
    /// Its offset counts from the start of the data.
    pub(crate) fn read(reader: &mut Reader<impl Read>) -> Result<Self, Fault> {
        let (name, dimensions) = (reader.name()?, reader.u32()?);
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return invalid(format!("the tensor {name} has {dimensions} dimensions"));
        }
        let sides = (0..dimensions).map(|_| reader.u64()).collect::<Result<Vec<_>, _>>()?;
        let (kind, offset) = (TensorType(reader.u32()?), reader.u64()?);
        let elements = sides.iter().try_fold(1_u64, |elements, &side| elements.checked_mul(side));
        let Some(elements @ 1..=0xffff_ffff_ffff) = elements else {
            return invalid(format!("the tensor {name} has the impossible shape {sides:?}"));
        };
        let (block, block_bytes) = kind.block().unwrap_or((1, 0));
        if !sides[0].is_multiple_of(block) {
            return invalid(format!("the rows of {name} are not whole blocks of {}", kind.name()));
        }
        let shape = sides.into_iter().rev().map(|side| side as usize).collect();
        Ok(Self { name, shape, kind, offset, bytes: elements / block * block_bytes })
    }
}
