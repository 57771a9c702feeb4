//! Rows of a stored matrix, in whichever form the checkpoint has it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use half::bf16;
use kvloom_kernels::{Format, Strip};
use safetensors::Dtype;
use serde_json::Value;

use super::{Checkpoint, Kind, Naming, Tensor};
use crate::error::LoadError;

/// Values that share a scale in MXFP4.
const MXFP4_BLOCK: usize = 32;
/// The magnitudes of a four-bit float, whose top bit is its sign.
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// How some of a checkpoint's matrices may be stored. They are widened as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quantization {
    None,
    /// Eight-bit floats, with a scale for each block of these rows and columns, or else one for the matrix.
    Fp8(Option<[usize; 2]>),
    /// Four-bit floats, with a power of two for each [`MXFP4_BLOCK`] of them.
    Mxfp4,
}

impl Quantization {
    /// From `quantization_config`.
    pub(crate) fn read(config: &Value) -> Result<Self, LoadError> {
        let block = serde_json::from_value::<Option<[usize; 2]>>(config["weight_block_size"].clone());
        match (config["quant_method"].as_str(), block) {
            _ if config.is_null() => Ok(Self::None),
            (Some("mxfp4"), _) => Ok(Self::Mxfp4),
            (Some("fp8"), Ok(block)) if block.is_none_or(|sides| !sides.contains(&0)) => Ok(Self::Fp8(block)),
            (Some("fp8"), _) => Err(LoadError::Unsupported("its weight_block_size is not two positive sizes".into())),
            (method, _) => Err(LoadError::Unsupported(format!(
                "its weights are quantized by {:?}, not \"fp8\" or \"mxfp4\"",
                method.unwrap_or("an unnamed method")
            ))),
        }
    }
}

enum Source {
    /// Floats, or one of GGUF's quantized forms.
    Tensor(Tensor),
    Fp8 {
        bytes: Tensor,
        scales: Vec<f32>,
        block: [usize; 2],
    },
    Mxfp4 {
        nibbles: Tensor,
        exponents: Tensor,
    },
    Memory(Vec<bf16>),
}

/// Evenly spaced rows of a stored matrix, and their biases. A stack of matrices counts as one tall one.
#[derive(Clone)]
pub(crate) struct Slab {
    source: Arc<Source>,
    /// For each row of the source.
    bias: Option<Arc<[f32]>>,
    first: usize,
    step: usize,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// How its rows are to be held. It starts as the form that loses nothing of a GGUF file, and as bf16 for the others.
    pub(crate) format: Format,
}

impl Checkpoint {
    /// All the rows of the tensor of this name and shape.
    pub(crate) fn slab(&self, name: &str, shape: &[usize]) -> Result<Slab, LoadError> {
        let (&columns, outer) = shape.split_last().expect("a matrix has columns");
        let kind = self.find(name).map(|tensor| tensor.kind);
        let source = match self.quantization {
            Quantization::Fp8(block) if kind == Some(Kind::Plain(Dtype::F8_E4M3)) => {
                let (bytes, name) =
                    (self.typed(name, shape, &[Kind::Plain(Dtype::F8_E4M3)])?, format!("{name}_scale_inv"));
                let (rows, stack) = (outer[outer.len() - 1], &outer[..outer.len() - 1]);
                let block = block.unwrap_or([rows, columns]);
                let mut grid = [stack, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])]].concat();
                // A single scale comes in several shapes.
                if let Some(stored) = self.find(&name).filter(|_| grid.iter().all(|&side| side == 1)) {
                    grid = vec![1; stored.shape.len()];
                }
                Source::Fp8 { bytes, scales: self.floats(&name, &grid)?, block }
            }
            Quantization::Mxfp4 if self.is_mxfp4(name) && columns.is_multiple_of(MXFP4_BLOCK) => {
                let blocks = [outer, &[columns / MXFP4_BLOCK]].concat();
                let nibbles = [&blocks[..], &[MXFP4_BLOCK / 2]].concat();
                Source::Mxfp4 {
                    nibbles: self.typed(&format!("{name}_blocks"), &nibbles, &[Kind::Plain(Dtype::U8)])?,
                    exponents: self.typed(&format!("{name}_scales"), &blocks, &[Kind::Plain(Dtype::U8)])?,
                }
            }
            _ => Source::Tensor(match kind {
                Some(quantized @ Kind::Quantized(_)) => self.typed(name, shape, &[quantized])?,
                _ => self.tensor(name, shape)?,
            }),
        };
        let format = match kind {
            Some(Kind::Quantized(quant)) => quant.into(),
            Some(Kind::Plain(Dtype::F16 | Dtype::F32)) if self.naming == Naming::Gguf => Format::F16,
            _ => Format::Bf16,
        };
        Ok(Slab {
            source: Arc::new(source),
            bias: None,
            first: 0,
            step: 1,
            rows: outer.iter().product(),
            columns,
            format,
        })
    }

    pub(crate) fn is_mxfp4(&self, name: &str) -> bool {
        self.find(&format!("{name}_blocks")).is_some()
    }
}

impl Slab {
    /// `bias` has an element for each row.
    pub(crate) fn with_bias(self, bias: &[f32]) -> Self {
        let mut spread = vec![0.0; self.first + self.rows * self.step];
        spread[self.first..].iter_mut().step_by(self.step).zip(bias).for_each(|(into, bias)| *into = *bias);
        Self { bias: Some(spread.into()), ..self }
    }

    pub(crate) fn bias(&self, row: usize) -> Option<f32> {
        self.bias.as_ref().map(|bias| bias[self.first + row * self.step])
    }

    pub(crate) fn part(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { first: self.first + rows.start * self.step, rows: rows.len(), ..self.clone() }
    }

    /// Consecutive parts of these heights.
    pub(crate) fn split<const N: usize>(&self, heights: [usize; N]) -> [Self; N] {
        let mut end = 0;
        heights.map(|height| {
            end += height;
            self.part(end - height..end)
        })
    }

    /// Consecutive parts of this height, but for a shorter last one.
    pub(crate) fn chunks(&self, height: usize) -> impl Iterator<Item = Self> {
        (0..self.rows).step_by(height).map(move |first| self.part(first..self.rows.min(first + height)))
    }

    /// The even rows and the odd ones.
    pub(crate) fn alternate_rows(&self) -> [Self; 2] {
        let (step, rows) = (2 * self.step, self.rows / 2);
        [0, 1].map(|parity| Self { first: self.first + parity * self.step, step, rows, ..self.clone() })
    }

    /// Reads it into memory, with its columns as rows.
    pub(crate) fn transposed(&self) -> io::Result<Self> {
        const BAND: usize = 32;
        let (rows, columns) = (self.columns, self.rows);
        let (mut turned, mut band) = (vec![bf16::ZERO; rows * columns], vec![bf16::ZERO; BAND * rows]);
        for first in (0..columns).step_by(BAND) {
            let band = &mut band[..BAND.min(columns - first) * rows];
            self.read(first, Strip::Bf16(band))?;
            for (row, turned) in turned.chunks_mut(columns).enumerate() {
                turned[first..].iter_mut().zip(band[row..].iter().step_by(rows)).for_each(|(into, x)| *into = *x);
            }
        }
        Ok(Self {
            source: Arc::new(Source::Memory(turned)),
            bias: None,
            first: 0,
            step: 1,
            rows,
            columns,
            format: self.format,
        })
    }

    /// Fills `into` with whole rows from `row` on. Only a GGUF file's can be read as anything but bf16.
    pub(crate) fn read(&self, row: usize, into: Strip<'_>) -> io::Result<()> {
        let columns = self.columns;
        match (into, &*self.source) {
            (Strip::Bf16(into), source) => {
                self.each_run(row, into, columns, |row, into| source.read(row, columns, into))
            }
            (Strip::F16(into), Source::Tensor(tensor)) => {
                self.each_run(row, into, columns, |row, into| tensor.read_f16(row * columns, into))
            }
            (Strip::Quantized(quant, into), Source::Tensor(tensor)) if tensor.kind == Kind::Quantized(quant) => {
                let bytes = quant.file_row_bytes(columns);
                self.each_run(row, into, bytes, |row, into| tensor.read_raw(row * bytes, into))
            }
            _ => unreachable!("a slab is read in its own format or as floats"),
        }
    }

    /// Cuts `into`, whose rows are `width` long, where they are not neighbours in the source. `read` gets each piece
    /// and its first row there.
    fn each_run<T>(
        &self,
        row: usize,
        into: &mut [T],
        width: usize,
        read: impl Fn(usize, &mut [T]) -> io::Result<()>,
    ) -> io::Result<()> {
        let together = if self.step == 1 { into.len() } else { width };
        let rows = (self.first + row * self.step..).step_by(self.step);
        rows.zip(into.chunks_mut(together)).try_for_each(|(row, into)| read(row, into))
    }
}

impl Source {
    fn read(&self, first_row: usize, columns: usize, into: &mut [bf16]) -> io::Result<()> {
        let first = first_row * columns;
        match self {
            Self::Tensor(tensor) => tensor.read_bf16(first, into)?,
            Self::Memory(values) => into.copy_from_slice(&values[first..][..into.len()]),
            Self::Fp8 { bytes, scales, block: [height, width] } => {
                let (rows, stored) = (bytes.shape[bytes.shape.len() - 2], bytes.read_bytes(first, into.len())?);
                for (row, (into, stored)) in (first_row..).zip(into.chunks_mut(columns).zip(stored.chunks(columns))) {
                    let band = row / rows * rows.div_ceil(*height) + row % rows / height;
                    let blocks = into.chunks_mut(*width).zip(stored.chunks(*width));
                    for ((into, stored), scale) in blocks.zip(&scales[band * columns.div_ceil(*width)..]) {
                        into.iter_mut().zip(stored).for_each(|(into, &byte)| *into = bf16::from_f32(fp8(byte) * scale));
                    }
                }
            }
            Self::Mxfp4 { nibbles, exponents } => {
                let nibbles = nibbles.read_bytes(first / 2, into.len() / 2)?;
                let exponents = exponents.read_bytes(first / MXFP4_BLOCK, into.len() / MXFP4_BLOCK)?;
                let blocks = into.chunks_mut(MXFP4_BLOCK).zip(nibbles.chunks(MXFP4_BLOCK / 2));
                for ((into, nibbles), exponent) in blocks.zip(exponents) {
                    let sizes = FP4.map(|size| bf16::from_f32(size * f32::from_bits(u32::from(exponent) << 23)));
                    let value =
                        |bits: u8| bf16::from_bits(sizes[usize::from(bits & 7)].to_bits() | u16::from(bits & 8) << 12);
                    for (into, &pair) in into.as_chunks_mut().0.iter_mut().zip(nibbles) {
                        *into = [value(pair), value(pair >> 4)];
                    }
                }
            }
        }
        Ok(())
    }
}

/// A float with a sign, four bits of exponent biased by 7, and three of fraction.
fn fp8(byte: u8) -> f32 {
    let (exponent, fraction) = (u32::from(byte >> 3 & 15), u32::from(byte & 7));
    let size =
        if exponent == 0 { fraction as f32 / 512.0 } else { f32::from_bits((exponent + 120) << 23 | fraction << 20) };
    if byte < 128 { size } else { -size }
}
