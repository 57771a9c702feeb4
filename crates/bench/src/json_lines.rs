//! Files of JSON values, one after another.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

/// An error names the file and the line.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Vec<T>> {
    let read = || {
        let text = std::fs::read_to_string(path)?;
        let values = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
        let values = values.collect::<Result<Vec<T>, _>>()?;
        ensure!(!values.is_empty(), "it is empty");
        Ok(values)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
