//! `call:f{city:<|"|>Paris<|"|>,days:3}`: bare keys in alphabetical order, and a token for a quote.

use std::collections::HashMap;

use kvloom_api::{Function, Tools};
use serde_json::Value;

use super::literal::{self, RAW_QUOTE};
use super::rules::{Rules, quoted};
use super::schema::{Kind, Schema};
use super::{Cursor, Notation, PartialCall, Stop};

/// Schemas that are nested deeper are not enforced.
const MAX_DEPTH: usize = 32;

pub(super) struct Gemma;

impl Notation for Gemma {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        text.expect("call:")?;
        let start = text.rest;
        call.name_before("{", text, tools)?;
        text.rest = &start[start.len() - text.rest.len() - 1..];
        literal::read(text, &mut call.arguments)
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        format!("call:{name}{}", write_value(arguments))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        let arguments = Values { rules, known: HashMap::new() }.object(Schema::of_arguments(function), 0);
        format!("{} {arguments}", quoted(&format!("call:{}", function.name)))
    }

    fn markers(&self) -> &'static str {
        RAW_QUOTE
    }
}

fn write_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{RAW_QUOTE}{text}{RAW_QUOTE}"),
        Value::Array(items) => format!("[{}]", items.iter().map(write_value).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by_key(|(key, _)| key.to_lowercase());
            let members: Vec<_> = members.iter().map(|(key, value)| format!("{key}:{}", write_value(value))).collect();
            format!("{{{}}}", members.join(","))
        }
        _ => value.to_string(),
    }
}

/// Makes the rules of one function's values.
struct Values<'r, 't> {
    rules: &'r mut Rules<'t>,
    /// The rule of each schema that has been met, by its address, since `$ref`s may form a cycle.
    known: HashMap<*const Value, String>,
}

impl Values<'_, '_> {
    fn value(&mut self, schema: Schema, depth: usize) -> String {
        let schema = if depth > MAX_DEPTH || self.rules.is_full() { schema.any() } else { schema };
        if let Some(name) = self.known.get(&schema.address()) {
            return name.clone();
        }
        let name = self.rules.new_name();
        self.known.insert(schema.address(), name.clone());
        let alternatives = schema.alternatives().into_iter();
        let alternatives: Vec<_> = alternatives.map(|(kind, schema)| self.of_kind(kind, schema, depth)).collect();
        self.rules.define_as(&name, &alternatives.join(" | "));
        name
    }

    fn of_kind(&mut self, kind: Kind, schema: Schema, depth: usize) -> String {
        match kind {
            Kind::Constant(value) => self.rules.markup(&write_value(value)),
            Kind::String => format!("{} {}", self.rules.markup(RAW_QUOTE), self.rules.raw_string(schema, RAW_QUOTE)),
            Kind::Object => self.object(schema, depth),
            Kind::Array => {
                let (item, (least, most)) = (self.value(schema.items(), depth + 1), schema.bounds("Items"));
                let most = most.map_or_else(String::new, |most| most.saturating_sub(1).to_string());
                let items = format!(r#"({item} ("," {item}){{{},{most}}})"#, least.saturating_sub(1));
                format!(r#""[" {items}{} "]""#, if least == 0 { "?" } else { "" })
            }
            Kind::Any => {
                let kinds = [Kind::String, Kind::Object, Kind::Array, Kind::Number, Kind::Boolean, Kind::Null];
                kinds.map(|kind| self.of_kind(kind, schema.any(), depth + 1)).join(" | ")
            }
            Kind::Integer | Kind::Number | Kind::Boolean | Kind::Null => self.rules.json_of_kind(schema, kind),
        }
    }

    fn object(&mut self, schema: Schema, depth: usize) -> String {
        let mut properties = schema.properties();
        if let Some(values) = schema.other_values().filter(|_| properties.is_empty()) {
            let member = format!(r"/[\w-]+:/ {}", self.value(values, depth + 1));
            return format!(r#""{{" ({member} ("," {member})*)? "}}""#);
        }
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        let mut members = Vec::new();
        for (key, schema, is_required) in properties {
            members.push((format!("{} {}", quoted(&format!("{key}:")), self.value(schema, depth + 1)), is_required));
        }
        format!(r#""{{" {} "}}""#, self.rules.in_order(&members, ","))
    }
}
