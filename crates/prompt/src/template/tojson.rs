//! The `tojson` filter, which in transformers is Python's `json.dumps`. minijinja's own escapes HTML and spells floats
//! otherwise, which would change the tokens.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, Value as Jinja};
use serde_json::Value;

use super::python::{self, failure};

struct Layout {
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
}

/// As a template's plain `tojson` writes `value`.
pub(crate) fn to_json(value: &Value) -> String {
    Layout { indent: None, item_separator: ", ".into(), key_separator: ": ".into(), ensure_ascii: false }.dump(value)
}

pub(super) fn filter(value: Jinja, ensure_ascii: Option<Jinja>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Jinja>>(name);
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(u8::try_from(indent).unwrap_or(0).into()),
    });
    let [item_separator, key_separator] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| failure("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = ensure_ascii.or(option("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if option("sort_keys")?.is_some_and(|flag| flag.is_true()) {
        value.sort_all_objects();
    }
    Ok(Layout { indent, item_separator, key_separator, ensure_ascii }.dump(&value))
}

impl Layout {
    fn dump(&self, value: &Value) -> String {
        let mut json = String::new();
        self.write(value, 0, &mut json);
        json
    }

    fn write(&self, value: &Value, depth: usize, json: &mut String) {
        match value {
            Value::Array(items) => self.write_all(['[', ']'], items.iter().map(|item| (None, item)), depth, json),
            Value::Object(members) => {
                self.write_all(['{', '}'], members.iter().map(|(key, item)| (Some(key), item)), depth, json);
            }
            Value::String(text) => self.write_string(text, json),
            Value::Number(number) if number.is_f64() => json.extend(number.as_f64().map(python::float)),
            _ => _ = write!(json, "{value}"),
        }
    }

    fn write_all<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
        json: &mut String,
    ) {
        let indent = self.indent.as_ref().filter(|_| items.len() > 0);
        let new_line = |depth| indent.map(|indent| format!("\n{}", indent.repeat(depth)));
        json.push(open);
        for (index, (key, item)) in items.enumerate() {
            json.push_str(if index > 0 { &self.item_separator } else { "" });
            json.extend(new_line(depth + 1));
            if let Some(key) = key {
                self.write_string(key, json);
                json.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, json);
        }
        json.extend(new_line(depth));
        json.push(close);
    }

    fn write_string(&self, text: &str, json: &mut String) {
        for c in Value::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' {
                c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(json, "\\u{unit:04x}"));
            } else {
                json.push(c);
            }
        }
    }
}
