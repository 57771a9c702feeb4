//! YAML files of settings, whose values are kept as they were typed.

use std::io::Read;
use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::NonFiniteFloatPolicy;

const MAX_BYTES: u64 = 1 << 20;

pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than {MAX_BYTES} bytes");
    Ok(text)
}

/// One key at the top of a file.
pub(crate) struct Setting {
    pub(crate) key: String,
    /// As YAML interprets it, so `no` is false and `012345` is a number.
    pub(crate) value: Value,
    /// The text of the value, or of each item of a list. A mapping's text is its JSON.
    pub(crate) texts: Vec<String>,
}

pub(crate) fn settings(text: &str) -> anyhow::Result<Vec<Setting>> {
    let values = interpret(text)?;
    if values.is_empty() {
        return Ok(Vec::new());
    }
    serde_saphyr::with_deserializer_from_str(text, |file| file.deserialize_map(AsTyped(values))).map_err(fault)
}

/// Refuses a key with nothing after it, at any depth: a template leaves one where a variable was not set, and the
/// default may turn a guard off. The keys in `sections` hold other keys, and may hold none.
pub(crate) fn refuse_blanks(text: &str, sections: &[&str]) -> anyhow::Result<()> {
    interpret(text)?.iter().try_for_each(|(key, value)| refuse_blank(key, value, sections))
}

fn refuse_blank(key: &str, value: &Value, sections: &[&str]) -> anyhow::Result<()> {
    match value {
        Value::Null if !sections.contains(&key) => bail!("`{key}` is empty: give it a value, or remove it"),
        Value::Array(items) => items.iter().try_for_each(|item| refuse_blank(key, item, sections)),
        Value::Object(keys) => keys.iter().try_for_each(|(key, value)| refuse_blank(key, value, sections)),
        _ => Ok(()),
    }
}

pub(crate) fn interpret(text: &str) -> anyhow::Result<Map<String, Value>> {
    // A key of hexadecimal digits, such as 12e4567, reads as a number that is too large.
    let options = serde_saphyr::options! { non_finite_float_policy: NonFiniteFloatPolicy::AsString };
    Ok(serde_saphyr::from_str_with_options::<Option<_>>(text, options).map_err(fault)?.unwrap_or_default())
}

/// A snippet of the file could show a key.
fn fault(error: serde_saphyr::Error) -> anyhow::Error {
    anyhow!("{}", error.without_snippet())
}

/// Reads a file a second time. The parser gives a scalar's own text only when asked for a string, and the first
/// reading tells where the scalars are.
struct AsTyped(Map<String, Value>);

impl<'de> Visitor<'de> for AsTyped {
    type Value = Vec<Setting>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut file: A) -> Result<Vec<Setting>, A::Error> {
        let mut settings = Vec::new();
        while let Some(key) = file.next_key::<String>()? {
            let value = self.0.get(&key).cloned().unwrap_or_default();
            let texts = match &value {
                Value::Object(_) => vec![file.next_value::<Value>()?.to_string()],
                Value::Array(_) => file.next_value::<Vec<Text>>()?.into_iter().map(|text| text.0).collect(),
                _ => vec![file.next_value::<Text>()?.0],
            };
            settings.push(Setting { key, value, texts });
        }
        Ok(settings)
    }
}

/// A scalar's text, which is empty for a null.
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(scalar: D) -> Result<Text, D::Error> {
        Ok(Text(Option::deserialize(scalar)?.unwrap_or_default()))
    }
}
