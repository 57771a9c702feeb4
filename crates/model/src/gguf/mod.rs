//! A GGUF file as a checkpoint: its settings in the terms of `config.json`, and its tensors under Llama's names.

mod families;
mod metadata;
pub(crate) mod names;

use std::path::Path;

use kvloom_gguf::read_parts;

use self::metadata::Metadata;
use crate::checkpoint::Checkpoint;
use crate::config::ModelConfig;
use crate::config::layers::FeedForward;
use crate::error::LoadError;

/// How llama.cpp's converter has rearranged a model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gguf {
    /// Whether the two dimensions that turn together are neighbours in each query head and key head.
    pub(crate) adjacent_pairs: bool,
    /// The length of all the tensors, if any is quantized.
    pub(crate) quantized_bytes: Option<u64>,
}

pub(crate) fn read_config(path: &Path) -> Result<ModelConfig, LoadError> {
    let parts = read_parts(path)?;
    let checkpoint = Checkpoint::of_gguf(&parts)?;
    let metadata = Metadata::new(path, &parts[0].1, &checkpoint);
    let (json, adjacent_pairs) = families::describe(&metadata)?;
    let mut config = ModelConfig::from_json(path, json)?;
    let bytes = parts.iter().flat_map(|(_, header)| &header.tensors).map(|tensor| tensor.bytes).sum();
    config.gguf = Some(Gguf { adjacent_pairs, quantized_bytes: checkpoint.is_quantized().then_some(bytes) });
    // The converter adds the offset to the gains, and gives experts the shape of any other matrix.
    config.decoder.gain_offset = 0.0;
    for layer in &mut config.decoder.layers {
        if let FeedForward::Experts(experts) = &mut layer.feed_forward {
            experts.interleaved = false;
        }
    }
    Ok(config)
}
