//! `f(city="Paris", exact=True)`

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::rules::{Rules, quoted};
use super::schema::{Kind, Schema};
use super::{Cursor, Notation, PartialCall, Stop, literal};
use crate::template::to_json;

/// One character of a string in single quotes, as a regular expression.
const QUOTED_CHARACTER: &str = r"(?:[^'\\\n\r]|\\['\\nr])";

pub(super) struct Python {
    /// Whether an argument that is a string has single quotes. Lists and objects are JSON either way.
    pub(super) single_quotes: bool,
}

impl Notation for Python {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        call.name_before("(", text, tools)?;
        literal::items(text, ")", "{}", &mut call.arguments, |text, json| {
            literal::push_string(json, text.until("=")?.trim());
            json.push(':');
            literal::read(text, json)
        })
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        let argument = |(key, value): (&String, &Value)| format!("{key}={}", self.write_value(value));
        format!("{name}({})", arguments.as_object().into_iter().flatten().map(argument).collect::<Vec<_>>().join(", "))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        let mut arguments = Vec::new();
        for (key, schema, is_required) in Schema::of_arguments(function).properties() {
            let values = schema.alternatives().into_iter().map(|(kind, schema)| self.value_rule(rules, kind, schema));
            let values = values.collect::<Vec<_>>().join(" | ");
            arguments.push((format!("{} ({values})", quoted(&format!("{key}="))), is_required));
        }
        format!(r#"{} {} ")""#, quoted(&format!("{}(", function.name)), rules.in_order(&arguments, ", "))
    }
}

impl Python {
    fn write_value(&self, value: &Value) -> String {
        match value {
            Value::String(text) if self.single_quotes => {
                let text = text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n").replace('\r', r"\r");
                format!("'{text}'")
            }
            _ => with_python_constants(value),
        }
    }

    fn value_rule(&self, rules: &mut Rules, kind: Kind, schema: Schema) -> String {
        match kind {
            Kind::String if self.single_quotes => rules.quoted_string(schema, "'", QUOTED_CHARACTER),
            _ => rules.value(schema, kind, |value| self.write_value(value)),
        }
    }
}

/// JSON, but for a value that is one of the three constants.
pub(super) fn with_python_constants(value: &Value) -> String {
    match value {
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Null => "None".into(),
        _ => to_json(value),
    }
}
