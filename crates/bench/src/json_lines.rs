//! Files of JSON values, one after another.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

/// Passes each value through `convert`. An error names the file, and the line on which the value starts.
pub(crate) fn read<T: DeserializeOwned, U>(
    path: &Path,
    convert: impl Fn(T) -> anyhow::Result<U>,
) -> anyhow::Result<Vec<U>> {
    let read = || {
        let file = std::fs::read(path)?;
        let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
        let (mut values, mut converted) = (serde_json::Deserializer::from_slice(text).into_iter(), Vec::new());
        while let (previous_end, Some(value)) = (values.byte_offset(), values.next()) {
            let line = || {
                let start = text.len() - text[previous_end..].trim_ascii_start().len();
                format!("line {}", text[..start].split(|&byte| byte == b'\n').count())
            };
            converted.push(value.map_err(anyhow::Error::from).and_then(&convert).with_context(line)?);
        }
        ensure!(!converted.is_empty(), "it is empty");
        Ok(converted)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
