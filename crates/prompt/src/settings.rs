//! Reading a model's text and JSON files as people and Python save them.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::FileError;

/// UTF-8, or what a byte order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String, FileError> {
    let bytes = std::fs::read(path).map_err(|error| FileError::unreadable(path, error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (.., true) => Err(FileError::unreadable(path, "the file is not UTF-8 text")),
    }
}

/// Reads one of a model's JSON files.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    serde_json::from_str(&null_for_non_finite(&read_text(path)?)).map_err(|error| {
        let fault = if error.is_eof() { "the file is truncated" } else { "the file is not valid" };
        FileError::unreadable(path, format!("{fault} ({error})"))
    })
}

/// An absent file has no settings.
pub(crate) fn read_settings(path: Option<&Path>) -> Result<Value, FileError> {
    path.map_or(Ok(Value::Null), read_json)
}

/// Python writes `Infinity` and `NaN` bare, which JSON does not allow.
fn null_for_non_finite(json: &str) -> String {
    let (mut fixed, mut in_string) = (String::with_capacity(json.len()), false);
    for piece in json.split_inclusive('"') {
        if in_string {
            fixed += piece;
            let inside = piece.strip_suffix('"').unwrap_or(piece);
            in_string = (inside.len() - inside.trim_end_matches('\\').len()) % 2 == 1;
        } else {
            fixed += &piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
            in_string = true;
        }
    }
    fixed
}
