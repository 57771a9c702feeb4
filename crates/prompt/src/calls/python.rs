//! `f(city="Paris", exact=True)`

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::rules::{Rules, quoted};
use super::schema::Schema;
use super::{Cursor, Notation, PartialCall, Stop, literal};
use crate::template::to_json;

pub(super) struct Python;

impl Notation for Python {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        call.name(text.until("(")?.trim(), tools)?;
        literal::items(text, ")", "{}", &mut call.arguments, |text, json| {
            literal::push_string(json, text.until("=")?.trim());
            json.push(':');
            literal::read(text, json)
        })
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        let argument = |(key, value): (&String, &Value)| match value {
            Value::Bool(true) => format!("{key}=True"),
            Value::Bool(false) => format!("{key}=False"),
            Value::Null => format!("{key}=None"),
            _ => format!("{key}={}", to_json(value)),
        };
        format!("{name}({})", arguments.as_object().into_iter().flatten().map(argument).collect::<Vec<_>>().join(", "))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        let mut arguments = Vec::new();
        for (key, schema, is_required) in Schema::of_arguments(function).properties() {
            arguments.push((format!("{} {}", quoted(&format!("{key}=")), rules.python_value(schema)), is_required));
        }
        format!(r#"{} {} ")""#, quoted(&format!("{}(", function.name)), rules.in_order(&arguments, ", "))
    }
}
