//! What is wrong with a file, and where.

use std::fmt::{self, Display};

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

const MAX_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Fault {
    /// Such as `plugins[2].parameters.threshold`.
    path: String,
    line: Option<u64>,
    message: String,
}

impl Fault {
    pub fn new(path: impl Into<String>, message: impl Display) -> Self {
        Self { path: path.into(), line: None, message: message.to_string() }
    }

    /// Finds the line of its path in `text`, or of the nearest thing above it that is written there.
    pub fn locate(mut self, text: &str) -> Self {
        let outline = Some(text).filter(|_| !self.path.is_empty()).and_then(|text| serde_saphyr::from_str(text).ok());
        let mut outline: &Outline = match &outline {
            Some(outline) => outline,
            None => return self,
        };
        for step in self.path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let Some((_, line, inner)) = outline.0.iter().find(|(name, ..)| name == step) else { break };
            (self.line, outline) = (Some(*line), inner);
        }
        self
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}, ")?;
        }
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

/// Reads YAML or JSON of up to 1 MiB. A null says nothing, as in Go. The fault has yet to be located.
pub fn read_yaml<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    if text.len() > MAX_BYTES {
        return Err(Fault::new("", "it is larger than 1 MiB"));
    }
    let mut value: Value = serde_saphyr::from_str(text).map_err(|error| Fault::new("", error.without_snippet()))?;
    drop_nulls(&mut value);
    if value.is_null() { Err(Fault::new("", "it is empty")) } else { read_value("", value) }
}

/// `path` is the place of `value`.
pub(crate) fn read_value<T: DeserializeOwned>(path: &str, value: Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| Fault::new(format!("{path}.{}", error.path()).trim_matches('.'), error.into_inner()))
}

/// A key with nothing after it, as a template leaves one, is an absent key.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The keys or positions within a YAML node, each with its line.
#[derive(Default)]
struct Outline(Vec<(String, u64, Outline)>);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        IgnoredAny.expecting(f)
    }

    scalars!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push((self.0.len().to_string(), item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<Spanned<String>, Self>()? {
            self.0.push((key.value, key.referenced.line(), value));
        }
        Ok(self)
    }
}
