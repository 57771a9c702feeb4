//! Reading tensors from safetensors files. They are read, not mapped, so loading never holds a second copy.

mod slab;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

pub(crate) use self::slab::{Quantization, Slab};
use crate::error::LoadError;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// What multimodal checkpoints put before the names of their decoder's tensors, each with what a decoder that stands
/// alone has there.
const PREFIXES: [(&str, &str); 6] = [
    ("model.text_model.", "model."),
    ("model.language_model.model.", "model."),
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.", "model."),
];

pub(crate) struct Checkpoint {
    tensors: HashMap<String, Tensor>,
    renames: &'static [(&'static str, &'static str)],
    quantization: Quantization,
}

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
                let alone = PREFIXES.iter().find_map(|(prefix, own)| Some([own, name.strip_prefix(prefix)?].concat()));
                tensors.insert(
                    alone.unwrap_or(name),
                    Tensor { file: Arc::clone(&file), offset, dtype: info.dtype, shape: info.shape.clone() },
                );
            }
        }
        Ok(Self { tensors, renames: &[], quantization: Quantization::None })
    }

    /// `renames` lists parts of the names that will be asked for, each with what may be stored in its place.
    pub(crate) fn stored_as(
        self,
        renames: &'static [(&'static str, &'static str)],
        quantization: Quantization,
    ) -> Self {
        Self { renames, quantization, ..self }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The float tensor of this name, which must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, LoadError> {
        self.typed(name, shape, &[Dtype::BF16, Dtype::F16, Dtype::F32])
    }

    /// All the values of such a tensor.
    pub(crate) fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        self.tensor(name, shape)?.read_f32(0, shape.iter().product()).map_err(LoadError::Load)
    }

    /// The name under which a tensor is stored, or else the likeliest one.
    fn stored_name(&self, name: &str) -> String {
        let renames = self.renames.iter().filter(|(part, _)| name.contains(part));
        let mut names: Vec<_> = renames.map(|(part, stored)| name.replacen(part, stored, 1)).collect();
        names.push(name.into());
        names.swap_remove(names.iter().position(|name| self.tensors.contains_key(name)).unwrap_or(0))
    }

    fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(&self.stored_name(name))
    }

    fn typed(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<Tensor, LoadError> {
        let name = self.stored_name(name);
        let tensor = self.tensors.get(&name).ok_or_else(|| LoadError::Mismatch(format!("{name} is missing")))?;
        if !dtypes.contains(&tensor.dtype) {
            let known: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
            return Err(LoadError::Unsupported(format!("{name} is {}, not {}", tensor.dtype, known.join(" or "))));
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

    fn read_bytes(&self, first: usize, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.read_raw(first, &mut bytes).map(|()| bytes)
    }

    fn read_f32(&self, first: usize, count: usize) -> io::Result<Vec<f32>> {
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
