//! The keys of a GGUF file's architecture, and what its tensors tell of the model's shape.

use std::path::Path;

use kvloom_gguf::Header;
use serde_json::{Value, json};

use crate::checkpoint::Checkpoint;
use crate::config::settings::MAX_LAYERS;
use crate::error::LoadError;

pub(super) struct Metadata<'a> {
    path: &'a Path,
    header: &'a Header,
    checkpoint: &'a Checkpoint,
    pub(super) architecture: &'a str,
    /// Without those that predict further tokens.
    pub(super) layers: usize,
}

impl<'a> Metadata<'a> {
    pub(super) fn new(path: &'a Path, header: &'a Header, checkpoint: &'a Checkpoint) -> Self {
        let architecture = header.text("general.architecture").unwrap_or("none named");
        let mut metadata = Self { path, header, checkpoint, architecture, layers: 0 };
        let count = |key| metadata.size(key).unwrap_or(0);
        metadata.layers = count("block_count").saturating_sub(count("nextn_predict_layers"));
        metadata
    }

    pub(super) fn check_layers(&self) -> Result<(), LoadError> {
        match self.layers {
            1..=MAX_LAYERS => Ok(()),
            layers => Err(self.invalid("block_count", &format!("is {layers}, not from 1 to {MAX_LAYERS}"))),
        }
    }

    fn invalid(&self, key: &str, fault: &str) -> LoadError {
        LoadError::Invalid { path: self.path.into(), cause: format!("{}.{key} {fault}", self.architecture) }
    }

    fn find(&self, key: &str) -> Option<&kvloom_gguf::Value> {
        self.header.get(&format!("{}.{key}", self.architecture))
    }

    /// A value that is not a list, or `null`.
    pub(super) fn get(&self, key: &str) -> Value {
        self.find(key).map_or(Value::Null, scalar)
    }

    /// A value that is either the same for all layers or listed for each.
    pub(super) fn of_layer(&self, key: &str, layer: usize) -> Value {
        let own = |value: &kvloom_gguf::Value| value.as_list().map_or(Some(value), |list| list.get(layer)).map(scalar);
        self.find(key).and_then(own).unwrap_or_default()
    }

    /// A flag for each layer, if the key lists them.
    pub(super) fn flags(&self, key: &str) -> Option<Vec<bool>> {
        self.find(key)?.as_list()?.get(..self.layers)?.iter().map(kvloom_gguf::Value::as_flag).collect()
    }

    pub(super) fn size(&self, key: &str) -> Result<usize, LoadError> {
        let size = self.find(key).and_then(kvloom_gguf::Value::as_u32).filter(|&size| size > 0);
        size.map(|size| size as usize).ok_or_else(|| self.invalid(key, "is missing or not a positive number"))
    }

    pub(super) fn start_token(&self) -> Value {
        self.header.get("tokenizer.ggml.bos_token_id").map_or(Value::Null, scalar)
    }

    /// Whether a layer has a tensor.
    pub(super) fn has(&self, layer: usize, name: &str) -> bool {
        self.shape(&format!("blk.{layer}.{name}")).is_some()
    }

    pub(super) fn shape(&self, stored: &str) -> Option<&[usize]> {
        self.checkpoint.stored(stored).map(|tensor| &tensor.shape[..])
    }

    /// The shape of a tensor in the first layer that has it.
    pub(super) fn first(&self, name: &str) -> Option<&[usize]> {
        (0..self.layers).find_map(|layer| self.shape(&format!("blk.{layer}.{name}")))
    }

    /// The inputs of the first such matrix, or `null`.
    pub(super) fn columns(&self, name: &str) -> Value {
        json!(self.first(name).and_then(|shape| shape.last()))
    }

    /// A factor for each pair of dimensions that turn, if the file has such a tensor.
    pub(super) fn factors(&self, stored: &str) -> Result<Option<Vec<f32>>, LoadError> {
        let tensor = self.checkpoint.stored(stored).filter(|tensor| tensor.len() <= kvloom_kernels::MAX_HEAD_DIM);
        tensor.map(|tensor| tensor.read_f32(0, tensor.len())).transpose().map_err(LoadError::Load)
    }
}

fn scalar(value: &kvloom_gguf::Value) -> Value {
    match value {
        kvloom_gguf::Value::Integer(integer) => json!(integer),
        kvloom_gguf::Value::Float(float) => json!(float),
        kvloom_gguf::Value::Flag(flag) => json!(flag),
        kvloom_gguf::Value::Text(text) => json!(text),
        kvloom_gguf::Value::List(_) => Value::Null,
    }
}
