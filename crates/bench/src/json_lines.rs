//! Files of JSON records: one after another, or in an array.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

/// Passes each record through `convert`. An error names the file, and the line on which the record starts.
pub(crate) fn read<T: DeserializeOwned, U>(
    path: &Path,
    optional_keys: &[&str],
    convert: impl Fn(T) -> anyhow::Result<U>,
) -> anyhow::Result<Vec<U>> {
    let read = || parse_all(&std::fs::read_to_string(path)?, optional_keys, convert);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Passes each record of a file's text through `convert`. An error names the line on which the record starts.
pub(crate) fn parse_all<T: DeserializeOwned, U>(
    text: &str,
    optional_keys: &[&str],
    convert: impl Fn(T) -> anyhow::Result<U>,
) -> anyhow::Result<Vec<U>> {
    let text = text.trim_start_matches('\u{feff}');
    // Of a slice of `text`.
    let line = |part: &str| format!("line {}", text[..part.as_ptr().addr() - text.as_ptr().addr()].split('\n').count());
    let (mut values, mut converted) = (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    while let (previous_end, Some(value)) = (values.byte_offset(), values.next()) {
        let value: &RawValue = value.with_context(|| line(text[previous_end..].trim_start()))?;
        let records = if value.get().starts_with('[') { serde_json::from_str(value.get())? } else { vec![value] };
        for record in records.into_iter().map(RawValue::get) {
            converted.push(parse(record, optional_keys).and_then(&convert).with_context(|| line(record))?);
        }
    }
    ensure!(!converted.is_empty(), "it is empty");
    Ok(converted)
}

/// An error names the key. A record may have keys of its own, such as an id, but none that is meant for one of
/// `optional_keys`, which would then count as absent.
pub(crate) fn parse<T: DeserializeOwned>(record: &str, optional_keys: &[&str]) -> anyhow::Result<T> {
    let (mut json, mut unknown) = (serde_json::Deserializer::from_str(record), Vec::new());
    let mut note = |key: serde_ignored::Path| unknown.push(key.to_string());
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut json, &mut note));
    let parsed = parsed.map_err(|error| {
        // The library's position counts from the record's start, not the file's.
        let message = error.inner().to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        if error.path().iter().next().is_none() { anyhow!("{cause}") } else { anyhow!("`{}`: {cause}", error.path()) }
    })?;
    let (tree, parse_tree) = (OnceCell::new(), || serde_json::from_str::<Value>(record).unwrap_or_default());
    for key in &unknown {
        let (parent, name) = key.rsplit_once('.').unwrap_or(("", key));
        let pointer = parent.split_terminator('.').flat_map(|step| ["/", step]).collect::<String>();
        if let Some(meant) = optional_keys.iter().find(|known| resembles(name, known))
            && tree.get_or_init(parse_tree).pointer(&pointer).is_none_or(|object| object.get(meant).is_none())
        {
            bail!("`{key}` looks like a misspelling of `{meant}`");
        }
    }
    Ok(parsed)
}

fn resembles(key: &str, known: &str) -> bool {
    let key = key.to_lowercase();
    key.contains(known.trim_end_matches('s')) || strsim::osa_distance(&key, known) <= 2
}

/// An integer, which may be written as `1200.0` or `1.2e3`, as data frames and spreadsheets write them.
#[derive(Clone)]
pub(crate) struct Whole<T>(pub(crate) T);

impl<'de, T: TryFrom<u64>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        whole(deserializer).map(Whole)
    }
}

pub(crate) fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(deserializer: D) -> Result<T, D::Error> {
    /// Above this, a float has lost digits.
    const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let number = Number::deserialize(deserializer)?;
    let float = number.as_f64().filter(|float| float.fract() == 0.0 && (0.0..=MAX_EXACT).contains(float));
    let integer = number.as_u64().or(float.map(|float| float as u64)).and_then(|integer| integer.try_into().ok());
    integer.ok_or_else(|| D::Error::custom(format!("{number} is not a whole number within its range")))
}
