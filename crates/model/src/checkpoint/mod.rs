//! Finding tensors in safetensors files or GGUF files.

mod slab;
mod tensor;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvloom_gguf::Header;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

pub(crate) use self::slab::{Quantization, Slab};
pub(crate) use self::tensor::Tensor;
use self::tensor::{GGUF_KINDS, Kind};
use crate::config::ModelConfig;
use crate::error::LoadError;
use crate::gguf::names;

const FLOATS: [Kind; 3] = [Kind::Plain(Dtype::BF16), Kind::Plain(Dtype::F16), Kind::Plain(Dtype::F32)];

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
    naming: Naming,
    quantization: Quantization,
    /// The stored names of the tensors that have been taken.
    taken: RefCell<HashSet<String>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Naming {
    /// Parts of the names that will be asked for, each with what may be stored in its place.
    Safetensors(&'static [(&'static str, &'static str)]),
    Gguf,
}

impl Checkpoint {
    /// The `files` of the decoder that `config` describes.
    pub(crate) fn of_decoder(config: &ModelConfig, files: &[PathBuf]) -> Result<Self, LoadError> {
        match files.first().filter(|_| config.gguf.is_some()) {
            Some(first) => Self::of_gguf(&kvloom_gguf::read_parts(first)?),
            None => Ok(Self {
                naming: Naming::Safetensors(config.family.renames),
                quantization: config.quantization,
                ..Self::open(files)?
            }),
        }
    }

    pub(crate) fn of_gguf(parts: &[(PathBuf, Header)]) -> Result<Self, LoadError> {
        let mut tensors = HashMap::new();
        for (path, header) in parts {
            let file = Arc::new(File::open(path).map_err(|cause| LoadError::Unreadable { path: path.clone(), cause })?);
            for kvloom_gguf::Tensor { name, shape, kind, offset, .. } in header.tensors.iter().cloned() {
                let stored = kind.name();
                let Some(&(_, kind)) = GGUF_KINDS.iter().find(|(known, _)| *known == stored) else {
                    let known = GGUF_KINDS.map(|(known, _)| known).join(", ");
                    return Err(LoadError::Unsupported(format!("its tensor {name} is {stored}, not one of {known}")));
                };
                tensors.insert(name, Tensor { file: Arc::clone(&file), offset, kind, shape });
            }
        }
        Ok(Self::of(tensors, Naming::Gguf))
    }

    fn of(tensors: HashMap<String, Tensor>, naming: Naming) -> Self {
        Self { tensors, naming, quantization: Quantization::None, taken: RefCell::default() }
    }

    /// Safetensors files, whose tensors go by their own names.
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
                    Tensor {
                        file: Arc::clone(&file),
                        offset,
                        kind: Kind::Plain(info.dtype),
                        shape: info.shape.clone(),
                    },
                );
            }
        }
        Ok(Self::of(tensors, Naming::Safetensors(&[])))
    }

    /// The tensor that a file has under this very name.
    pub(crate) fn stored(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.tensors.values().any(|tensor| matches!(tensor.kind, Kind::Quantized(_)))
    }

    /// A GGUF file has no setting for many of the things that a model can have, only tensors. So one that a decoder of
    /// `layers` layers has not taken stands for something that it would get wrong.
    pub(crate) fn refuse_untaken(&self, layers: usize) -> Result<(), LoadError> {
        let left = |name: &&String| !self.taken.borrow().contains(*name) && !names::is_spare(name, layers);
        match self.tensors.keys().filter(left).min().filter(|_| self.naming == Naming::Gguf) {
            Some(name) => {
                Err(LoadError::Unsupported(format!("its tensor {name} is not implemented for its architecture")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The float tensor of this name, which must have this shape.
    pub(crate) fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, LoadError> {
        self.typed(name, shape, &FLOATS)
    }

    /// All the values of such a tensor.
    pub(crate) fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        self.tensor(name, shape)?.read_f32(0, shape.iter().product()).map_err(LoadError::Load)
    }

    /// The name under which a tensor is stored, or else the likeliest one.
    fn stored_name(&self, name: &str) -> String {
        let mut names = match self.naming {
            Naming::Safetensors(renames) => {
                let renames = renames.iter().filter(|(part, _)| name.contains(part));
                renames.map(|(part, stored)| name.replacen(part, stored, 1)).collect()
            }
            Naming::Gguf => names::candidates(name),
        };
        names.push(name.into());
        names.swap_remove(names.iter().position(|name| self.tensors.contains_key(name)).unwrap_or(0))
    }

    fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(&self.stored_name(name))
    }

    fn typed(&self, name: &str, shape: &[usize], kinds: &[Kind]) -> Result<Tensor, LoadError> {
        let name = self.stored_name(name);
        let tensor = self.tensors.get(&name).ok_or_else(|| LoadError::Mismatch(format!("{name} is missing")))?;
        if !kinds.contains(&tensor.kind) {
            let known: Vec<_> = kinds.iter().map(Kind::to_string).collect();
            return Err(LoadError::Unsupported(format!("{name} is {}, not {}", tensor.kind, known.join(" or "))));
        }
        // GGUF drops and adds sides of 1, and folds some vectors.
        let sides = |shape: &[usize]| shape.iter().copied().filter(|&side| side > 1).collect::<Vec<_>>();
        let reshaped = sides(&tensor.shape) == sides(shape) || shape == [tensor.len()];
        let whole_rows = matches!(tensor.kind, Kind::Plain(_)) || tensor.shape.last() == shape.last();
        if tensor.shape != shape && !(self.naming == Naming::Gguf && reshaped && whole_rows) {
            return Err(LoadError::Mismatch(format!("{name} has shape {:?}, not {shape:?}", tensor.shape)));
        }
        self.taken.borrow_mut().insert(name);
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
