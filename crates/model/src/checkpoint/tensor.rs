//! A stored tensor. It is read, not mapped, so loading never holds a second copy.

use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use half::{bf16, f16};
use kvloom_kernels::Quant;
use safetensors::Dtype;

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain(Dtype),
    Quantized(Quant),
}

/// The types of GGUF that the engine runs.
pub(super) const GGUF_KINDS: [(&str, Kind); 14] = [
    ("F32", Kind::Plain(Dtype::F32)),
    ("F16", Kind::Plain(Dtype::F16)),
    ("BF16", Kind::Plain(Dtype::BF16)),
    ("Q8_0", Kind::Quantized(Quant::Q8_0)),
    ("Q6_K", Kind::Quantized(Quant::Q6K)),
    ("Q5_K", Kind::Quantized(Quant::Q5K)),
    ("Q5_0", Kind::Quantized(Quant::Q5_0)),
    ("Q5_1", Kind::Quantized(Quant::Q5_1)),
    ("Q4_K", Kind::Quantized(Quant::Q4K)),
    ("Q4_0", Kind::Quantized(Quant::Q4_0)),
    ("Q4_1", Kind::Quantized(Quant::Q4_1)),
    ("IQ4_XS", Kind::Quantized(Quant::Iq4Xs)),
    ("IQ4_NL", Kind::Quantized(Quant::Iq4Nl)),
    ("MXFP4", Kind::Quantized(Quant::Mxfp4)),
];

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            _ => f.write_str(GGUF_KINDS.iter().find(|(_, kind)| kind == self).map_or("quantized", |(name, _)| name)),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
    pub(super) kind: Kind,
    pub(crate) shape: Vec<usize>,
}

impl Tensor {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `into` with the elements from `first` on, rounded to bf16.
    pub(crate) fn read_bf16(&self, first: usize, into: &mut [bf16]) -> io::Result<()> {
        self.read_narrowed(Dtype::BF16, bf16::from_f32, first, into)
    }

    pub(super) fn read_f16(&self, first: usize, into: &mut [f16]) -> io::Result<()> {
        self.read_narrowed(Dtype::F16, f16::from_f32, first, into)
    }

    pub(super) fn read_bytes(&self, first: usize, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.read_raw(first, &mut bytes).map(|()| bytes)
    }

    /// `count` elements from `first` on. Those of a quantized tensor are whole rows.
    pub(crate) fn read_f32(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
        match self.kind {
            Kind::Plain(Dtype::BF16) => self.read_widened::<bf16>(first, count),
            Kind::Plain(Dtype::F16) => self.read_widened::<f16>(first, count),
            Kind::Plain(_) => self.read_widened::<f32>(first, count),
            Kind::Quantized(quant) => {
                let stored = self.read_bytes(quant.file_row_bytes(first), quant.file_row_bytes(count))?;
                quant.widen(&stored, self.shape[self.shape.len() - 1])
            }
        }
    }

    /// `T` is `dtype`.
    fn read_narrowed<T: bytemuck::Pod>(
        &self,
        dtype: Dtype,
        narrow: fn(f32) -> T,
        first: usize,
        into: &mut [T],
    ) -> io::Result<()> {
        if self.kind == Kind::Plain(dtype) {
            return self.read_raw(first, into);
        }
        let floats = self.read_f32(first, into.len())?;
        into.iter_mut().zip(floats).for_each(|(into, float)| *into = narrow(float));
        Ok(())
    }

    fn read_widened<T: bytemuck::Pod + Into<f32>>(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
        let mut elements = vec![T::zeroed(); count];
        self.read_raw(first, &mut elements)?;
        Ok(elements.into_iter().map(Into::into).collect())
    }

    pub(super) fn read_raw<T: bytemuck::Pod>(&self, first: usize, into: &mut [T]) -> io::Result<()> {
        self.file.read_exact_at(bytemuck::cast_slice_mut(into), self.offset + (first * size_of::<T>()) as u64)
    }
}
