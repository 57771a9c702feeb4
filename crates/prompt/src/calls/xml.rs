//! `<function=f>`, then `<parameter=city>`, the bare value and `</parameter>` for each argument, each on its own line.

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::rules::{Rules, quoted};
use super::schema::{Kind, Schema};
use super::{Cursor, Notation, PartialCall, Stop, literal};

const END_VALUE: &str = "</parameter>";
const END_CALL: &str = "</function>";

pub(super) struct Xml {
    /// Spells a value that is no string.
    pub(super) write_value: fn(&Value) -> String,
}

impl Notation for Xml {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        text.expect("<function=")?;
        let schema = Schema::of_arguments(call.name_before(">", text, tools)?);
        let json = &mut call.arguments;
        json.push('{');
        while !text.take(END_CALL)? {
            text.expect("<parameter=")?;
            let key = text.until(">")?;
            json.push_str(if json.len() > 1 { "," } else { "" });
            literal::push_string(json, key);
            json.push(':');
            read_value(text, schema.property(key), json)?;
        }
        json.push('}');
        Ok(())
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        let argument =
            |(key, value): (&String, &Value)| format!("<parameter={key}>\n{}\n{END_VALUE}\n", self.bare(value));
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
                    Kind::Constant(value) => quoted(&format!("{}{end}", self.bare(value))),
                    _ => format!("{} {}", rules.value(schema, kind, self.write_value), quoted(&end)),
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

impl Xml {
    fn bare(&self, value: &Value) -> String {
        value.as_str().map_or_else(|| (self.write_value)(value), Into::into)
    }
}

/// Reads a value and its closing tag. Of one that is not yet whole, it appends the start as soon as its kind is sure.
fn read_value(text: &mut Cursor, schema: Schema, json: &mut String) -> Result<(), Stop> {
    if !schema.takes_text() && matches!(text.peek()?, '{' | '[') {
        literal::read(text, json)?;
        return text.expect(END_VALUE);
    }
    let value = text.before(END_VALUE);
    let value = value.strip_prefix('\n').unwrap_or(value);
    let value = value.strip_suffix('\n').unwrap_or(value);
    let outcome = text.until(END_VALUE).map(drop);
    if outcome.is_ok() {
        push_value(json, value, schema);
    } else if schema.alternatives().iter().all(|(kind, _)| kind.is_text()) || !may_become_literal(value) {
        literal::push_string_start(json, value);
    }
    outcome
}

fn may_become_literal(start: &str) -> bool {
    let mut cursor = Cursor::new(start, false);
    match literal::read(&mut cursor, &mut String::new()) {
        Ok(()) => cursor.rest.trim().is_empty(),
        Err(stop) => stop == Stop::Incomplete,
    }
}

/// Nothing marks a string, so only the schema tells `1` from `"1"`.
fn push_value(json: &mut String, text: &str, schema: Schema) {
    let (mut cursor, mut parsed) = (Cursor::new(text, true), String::new());
    let is_literal = literal::read(&mut cursor, &mut parsed).is_ok() && cursor.rest.trim().is_empty();
    match serde_json::from_str::<Value>(&parsed).ok().filter(|value| is_literal && !value.is_string()) {
        Some(value) if schema.takes_kind_of(&value) || !schema.takes_text() => json.push_str(&parsed),
        _ => literal::push_string(json, text),
    }
}
