//! The notations whose arguments are a JSON object.

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::rules::{Rules, quoted};
use super::{Cursor, Notation, PartialCall, Stop, literal};
use crate::template::to_json;

/// `{"name": "f", "arguments": {"x": 1}}`
pub(super) struct Object {
    pub(super) arguments_key: &'static str,
}

impl Notation for Object {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        text.expect("{")?;
        literal::items(text, "}", "{}", &mut String::new(), |text, unused| {
            let key = literal::string(text)?.ok_or(Stop::Invalid)?;
            text.expect(":")?;
            match key.as_str() {
                "name" => call.name(&literal::string(text)?.ok_or(Stop::Invalid)?, tools).map(drop),
                "arguments" | "parameters" if call.arguments.is_empty() => literal::read(text, &mut call.arguments),
                _ => literal::read(text, unused),
            }
        })?;
        if call.arguments.is_empty() {
            call.arguments.push_str("{}");
        }
        if call.name.is_empty() { Err(Stop::Invalid) } else { Ok(()) }
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        format!("{}{}}}", self.head(name), to_json(arguments))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        format!(r#"{} {} "}}""#, quoted(&self.head(&function.name)), rules.json_arguments(function))
    }
}

impl Object {
    fn head(&self, name: &str) -> String {
        format!(r#"{{"name": {}, "{}": "#, Value::from(name), self.arguments_key)
    }
}

/// `f[ARGS]{"x": 1}`
pub(super) struct NameThenJson {
    pub(super) separator: &'static str,
}

impl Notation for NameThenJson {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        call.name(text.until(self.separator)?.trim(), tools)?;
        literal::read(text, &mut call.arguments)
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        format!("{name}{}{}", self.separator, to_json(arguments))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        format!("{} {} {}", quoted(&function.name), rules.markup(self.separator), rules.json_arguments(function))
    }

    fn markers(&self) -> &'static str {
        self.separator
    }
}
