//! The settings in `config.json`, read by name over a family's defaults.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::LoadError;

/// The largest size of anything. It keeps products of sizes from overflowing.
const MAX_SIZE: usize = 1 << 24;
pub(crate) const MAX_LAYERS: usize = 4096;

pub(crate) fn read_json(path: &Path) -> Result<Value, LoadError> {
    let text = std::fs::read_to_string(path).map_err(|cause| LoadError::Unreadable { path: path.into(), cause })?;
    // Python writes `Infinity`, which is not JSON, for a limit that does not bind. As an f32, this is the same.
    serde_json::from_str(&text.trim_start_matches('\u{feff}').replace("Infinity", "1e99"))
        .map_err(|cause| LoadError::Invalid { path: path.into(), cause: cause.to_string() })
}

pub(crate) fn unsupported<T>(cause: impl Display) -> Result<T, LoadError> {
    Err(LoadError::Unsupported(cause.to_string()))
}

/// An entry of `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LayerType {
    Full,
    Sliding,
    /// Whichever recurrence the family has.
    Linear,
    Convolution,
}

impl LayerType {
    fn named(name: &str) -> Option<Self> {
        match name {
            "full_attention" | "attention" => Some(Self::Full),
            "sliding_attention" => Some(Self::Sliding),
            "linear_attention" | "mamba" => Some(Self::Linear),
            "conv" => Some(Self::Convolution),
            _ => None,
        }
    }

    /// For a pattern in which every `period`th layer has full attention, and the others are `self`.
    pub(crate) fn with_full_every(self, period: usize, layer: usize) -> Self {
        if (layer + 1).is_multiple_of(period) { Self::Full } else { self }
    }
}

pub(crate) struct Settings<'a> {
    path: &'a Path,
    file: Value,
    defaults: Value,
    read: RefCell<HashSet<&'static str>>,
}

impl<'a> Settings<'a> {
    pub(crate) fn new(path: &'a Path, file: Value, defaults: Value) -> Self {
        Self { path, file, defaults, read: RefCell::default() }
    }

    /// Reads a value that the file has at or under `key`.
    pub(crate) fn parse<T: DeserializeOwned>(&self, key: &str, value: &Value) -> Result<T, LoadError> {
        serde_path_to_error::deserialize(value).map_err(|cause| self.invalid(format!("{key}: {cause}")))
    }

    /// A setting that `null` turns off.
    pub(crate) fn optional<T: DeserializeOwned>(&self, key: &'static str) -> Result<Option<T>, LoadError> {
        self.read.borrow_mut().insert(key);
        self.parse(key, self.file.get(key).unwrap_or(&self.defaults[key]))
    }

    /// A setting for which `null` stands for the default.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &'static str) -> Result<T, LoadError> {
        match self.optional(key)? {
            Some(value) => Ok(value),
            None if self.defaults[key].is_null() => Err(self.invalid(format!("{key} is missing"))),
            None => self.parse(key, &self.defaults[key]),
        }
    }

    pub(crate) fn flag(&self, key: &'static str) -> Result<bool, LoadError> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub(crate) fn positive(&self, key: &'static str) -> Result<f32, LoadError> {
        let value: f32 = self.get(key)?;
        if value > 0.0 && value.is_finite() { Ok(value) } else { Err(self.invalid(format!("{key} must be positive"))) }
    }

    pub(crate) fn optional_positive(&self, key: &'static str) -> Result<Option<f32>, LoadError> {
        self.optional::<f32>(key)?.map(|_| self.positive(key)).transpose()
    }

    pub(crate) fn size(&self, key: &'static str) -> Result<usize, LoadError> {
        self.within(key, self.get(key)?, MAX_SIZE)
    }

    pub(crate) fn optional_size(&self, key: &'static str) -> Result<Option<usize>, LoadError> {
        self.optional(key)?.map(|size| self.check_size(key, size)).transpose()
    }

    /// A size for which 0, like `null`, means that the model has no such part.
    pub(crate) fn size_or_none(&self, key: &'static str) -> Result<Option<usize>, LoadError> {
        self.optional(key)?.filter(|&size| size > 0).map(|size| self.check_size(key, size)).transpose()
    }

    pub(crate) fn check_size(&self, name: &str, size: usize) -> Result<usize, LoadError> {
        self.within(name, size, MAX_SIZE)
    }

    /// A count of positions.
    pub(crate) fn length(&self, key: &'static str) -> Result<usize, LoadError> {
        self.within(key, self.get(key)?, u32::MAX as usize)
    }

    /// `first`, unless the file has only the other spelling.
    pub(crate) fn spelling(&self, first: &'static str, other: &'static str) -> &'static str {
        if self.file.get(first).is_none() && self.file.get(other).is_some() { other } else { first }
    }

    /// The type of each layer, which must be one of `known`. `default` gives it if the file has no `layer_types`.
    pub(crate) fn layer_types(
        &self,
        known: &[LayerType],
        default: impl Fn(usize) -> LayerType,
    ) -> Result<Vec<LayerType>, LoadError> {
        let count = self.within("num_hidden_layers", self.get("num_hidden_layers")?, MAX_LAYERS)?;
        let key = self.spelling("layer_types", "layers_block_type");
        let Some(names) = self.optional::<Vec<String>>(key)? else { return Ok((0..count).map(default).collect()) };
        if names.len() < count {
            return Err(self.invalid(format!("{key} lists {} of {count} layers", names.len())));
        }
        let kind = |name: &String| match LayerType::named(name) {
            Some(kind) if known.contains(&kind) => Ok(kind),
            _ => unsupported(format!("its architecture has no layer type {name:?}")),
        };
        names[..count].iter().map(kind).collect()
    }

    /// Refuses the settings that change other families' results, unless this family has read them or they are off.
    pub(crate) fn refuse_unread(&self) -> Result<(), LoadError> {
        let neutral = json!({
            "alibi": false, "attention_bias": false, "attention_chunk_size": null, "attention_k_eq_v": false,
            "attention_multiplier": null, "attn_logit_softcapping": null, "attn_output_gate": false, "clip_qkv": null,
            "embedding_multiplier": 1, "final_logit_softcapping": null, "is_causal": true, "lm_head_bias": false,
            "logit_scale": 1, "logits_scaling": 1, "mlp_bias": false, "no_rope_layers": [],
            "normalization_function": "rmsnorm", "num_kv_shared_layers": 0, "per_layer_config": {},
            "query_pre_attn_scalar": null, "residual_multiplier": 1, "rope_interleaved": false,
            "use_bidirectional_attention": false,
        });
        for (key, neutral) in neutral.as_object().into_iter().flatten() {
            let value = &self.file[key];
            let off = value.is_null() || value == neutral || value.is_number() && value.as_f64() == neutral.as_f64();
            if !off && !self.read.borrow().contains(key.as_str()) {
                return unsupported(format!("it sets {key} to {value}, which is not implemented for its architecture"));
            }
        }
        Ok(())
    }

    /// Refuses any value of `key` but these. It may be absent.
    pub(crate) fn expect(&self, key: &'static str, known: &[Value]) -> Result<(), LoadError> {
        match self.optional::<Value>(key)? {
            Some(value) if !known.contains(&value) => unsupported(format!("its {key} is {value}, not {}", known[0])),
            _ => Ok(()),
        }
    }

    fn within(&self, name: &str, value: usize, most: usize) -> Result<usize, LoadError> {
        if (1..=most).contains(&value) {
            Ok(value)
        } else {
            Err(self.invalid(format!("{name} is {value}, not from 1 to {most}")))
        }
    }

    fn invalid(&self, cause: String) -> LoadError {
        LoadError::Invalid { path: self.path.into(), cause }
    }
}
