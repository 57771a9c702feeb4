//! Reading tensors from safetensors files. They are read, not mapped, so loading never holds a second copy.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::error::LoadError;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) struct Checkpoint(HashMap<String, Tensor>);

#[derive(Clone)]
pub(crate) struct Tensor {
    file: Arc<File>,
    offset: u64,
    dtype: Dtype,
    pub(crate) shape: Vec<usize>,
}

impl Checkpoint {
    pub(crate) fn open(paths: &[PathBuf]) -> Result<Self, LoadError> {
        let mut tensors = HashMap::new();
        for path in paths {
            let (file, data_start, metadata) = read_header(path)?;
            let file = Arc::new(file);
            for (name, info) in metadata.tensors() {
                let offset = data_start + info.data_offsets.0 as u64;
                tensors.insert(
                    // A vision model's decoder goes by the names of a decoder that stands alone.
                    name.replacen("model.text_model.", "model.", 1),
                    Tensor { file: Arc::clone(&file), offset, dtype: info.dtype, shape: info.shape.clone() },
                );
            }
        }
        Ok(Self(tensors))
    }

    /// The float tensor of this name, which must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, LoadError> {
        let tensor = self.0.get(name).ok_or_else(|| LoadError::Mismatch(format!("{name} is missing")))?;
        if !matches!(tensor.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            return Err(LoadError::Unsupported(format!("{name} is {}, not BF16, F16 or F32", tensor.dtype)));
        }
        if tensor.shape != shape {
            return Err(LoadError::Mismatch(format!("{name} has shape {:?}, not {shape:?}", tensor.shape)));
        }
        Ok(tensor.clone())
    }
}

/// Returns the file, where its data starts, and its tensors, all of which are checked to lie within it.
fn read_header(path: &Path) -> Result<(File, u64, Metadata), LoadError> {
    let unreadable = |cause| LoadError::Unreadable { path: path.into(), cause };
    let invalid = |cause| LoadError::Invalid { path: path.into(), cause };
    let file = File::open(path).map_err(unreadable)?;
    let found = file.metadata().map_err(unreadable)?.len();
    let need = |needed| {
        if found < needed { Err(LoadError::Truncated { path: path.into(), found, needed }) } else { Ok(needed) }
    };

    let mut length = [0; size_of::<u64>()];
    let header_start = need(length.len() as u64)?;
    file.read_exact_at(&mut length, 0).map_err(unreadable)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(invalid("it is not a safetensors file (a Git LFS pointer, perhaps)".into()));
    }
    let data_start = need(header_start + length)?;
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, header_start).map_err(unreadable)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|cause| invalid(format!("bad header: {cause}")))?;
    need(data_start.saturating_add(metadata.data_len() as u64))?;
    Ok((file, data_start, metadata))
}

impl Tensor {
    /// Fills `into` with the elements from `first` on, rounded to bf16.
    pub(crate) fn read_bf16(&self, first: usize, into: &mut [bf16]) -> io::Result<()> {
        if self.dtype == Dtype::BF16 {
            return self.read_raw(first, into);
        }
        let floats = self.read_f32(first, into.len())?;
        into.iter_mut().zip(floats).for_each(|(into, float)| *into = bf16::from_f32(float));
        Ok(())
    }

    pub(crate) fn read_f32(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
        match self.dtype {
            Dtype::BF16 => self.read_widened::<bf16>(first, count),
            Dtype::F16 => self.read_widened::<f16>(first, count),
            _ => self.read_widened::<f32>(first, count),
        }
    }

    fn read_widened<T: bytemuck::Pod + Into<f32>>(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
        let mut elements = vec![T::zeroed(); count];
        self.read_raw(first, &mut elements)?;
        Ok(elements.into_iter().map(Into::into).collect())
    }

    fn read_raw<T: bytemuck::Pod>(&self, first: usize, into: &mut [T]) -> io::Result<()> {
        self.file.read_exact_at(bytemuck::cast_slice_mut(into), self.offset + (first * size_of::<T>()) as u64)
    }
}
