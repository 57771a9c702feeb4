//! `<function=f>`, then `<parameter=city>`, the bare value and `</parameter>` for each argument, each on its own line.

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::rules::{Rules, quoted};
use super::schema::{Kind, Schema};
use super::{Cursor, Notation, PartialCall, Stop, literal};
use crate::template::to_json;

const END_VALUE: &str = "</parameter>";
const END_CALL: &str = "</function>";

pub(super) struct Xml;

impl Notation for Xml {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        text.expect("<function=")?;
        let schema = Schema::of_arguments(call.name(text.until(">")?, tools)?);
        let json = &mut call.arguments;
        json.push('{');
        while !text.take(END_CALL)? {
            text.expect("<parameter=")?;
            let key = text.until(">")?;
            json.push_str(if json.len() > 1 { "," } else { "" });
            literal::push_string(json, key);
            json.push(':');
            let value = text.until(END_VALUE)?;
            let value = value.strip_prefix('\n').unwrap_or(value);
            push_value(json, value.strip_suffix('\n').unwrap_or(value), schema.property(key));
        }
        json.push('}');
        Ok(())
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        let argument = |(key, value): (&String, &Value)| {
            format!("<parameter={key}>\n{}\n{END_VALUE}\n", value.as_str().map_or_else(|| to_json(value), Into::into))
        };
        let arguments: String = arguments.as_object().into_iter().flatten().map(argument).collect();
        format!("<function={name}>\n{arguments}{END_CALL}")
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        let (end, mut arguments) = (format!("\n{END_VALUE}"), Vec::new());
        for (key, schema, is_required) in Schema::of_arguments(function).properties() {
            let mut values = Vec::new();
            for (kind, schema) in schema.alternatives() {
                values.push(match kind {
                    Kind::String | Kind::Any => rules.raw_string(schema, &end),
                    Kind::Constant(Value::String(text)) => quoted(&format!("{text}{end}")),
                    Kind::Constant(value) => quoted(&format!("{}{end}", to_json(value))),
                    _ => format!("{} {}", rules.json_of_kind(schema, kind), quoted(&end)),
                });
                // Free text covers the rest, and the lexer could not tell them from it.
                if matches!(kind, Kind::String | Kind::Any) && schema.is_free_text() {
                    values = values.split_off(values.len() - 1);
                    break;
                }
            }
            let value = rules.define(&values.join(" | "));
            arguments.push((format!(r#"{} {value} "\n""#, quoted(&format!("<parameter={key}>\n"))), is_required));
        }
        let head = quoted(&format!("<function={}>\n", function.name));
        format!("{head} {} {}", rules.in_order(&arguments, ""), quoted(END_CALL))
    }
}

/// Nothing marks a string, so only the schema tells `1` from `"1"`.
fn push_value(json: &mut String, text: &str, schema: Schema) {
    let (mut cursor, mut parsed) = (Cursor::new(text, true), String::new());
    let is_literal = literal::read(&mut cursor, &mut parsed).is_ok() && cursor.rest.trim().is_empty();
    match serde_json::from_str::<Value>(&parsed).ok().filter(|value| is_literal && !value.is_string()) {
        Some(value) if schema.takes_kind_of(&value) || !schema.takes_kind_of(&text.into()) => json.push_str(&parsed),
        _ => literal::push_string(json, text),
    }
}
