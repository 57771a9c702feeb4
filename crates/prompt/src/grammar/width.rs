//! Refuses schemas that would take too long to compile: the library's work is quadratic in an object's properties, and
//! cubic if their number is constrained.

use std::collections::HashSet;

use kvloom_api::Grammar;
use serde_json::Value;

/// Different names in one schema. They are counted over the whole, since `allOf` can join objects.
const MAX_PROPERTIES: usize = 5000;
/// In an object with `minProperties` or `maxProperties`.
const MAX_COUNTED_PROPERTIES: usize = 256;

pub(super) fn check(grammar: &Grammar) -> Result<(), String> {
    match grammar {
        Grammar::Json(schema) => check_properties(schema),
        Grammar::Rules(rules) => rules.match_indices("%json").try_for_each(|(at, directive)| {
            match serde_json::Deserializer::from_str(&rules[at + directive.len()..]).into_iter().next() {
                Some(Ok(schema)) => check_properties(&schema),
                _ => Ok(()),
            }
        }),
        Grammar::Regex(_) | Grammar::Choice(_) => Ok(()),
    }
}

pub(crate) fn check_properties(schema: &Value) -> Result<(), String> {
    check_schema(schema, &mut HashSet::new())
}

fn check_schema<'a>(schema: &'a Value, names: &mut HashSet<&'a str>) -> Result<(), String> {
    let properties = schema["properties"].as_object();
    names.extend(properties.into_iter().flatten().map(|(name, _)| name.as_str()));
    names.extend(schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
    if names.len() > MAX_PROPERTIES {
        return Err(format!("a schema may name at most {MAX_PROPERTIES} properties"));
    }
    let is_counted = schema["minProperties"].is_number() || schema["maxProperties"].is_number();
    if is_counted && properties.is_some_and(|properties| properties.len() > MAX_COUNTED_PROPERTIES) {
        return Err(format!(
            "an object with minProperties or maxProperties may name at most {MAX_COUNTED_PROPERTIES} properties"
        ));
    }
    match schema {
        Value::Array(items) => items.iter().try_for_each(|item| check_schema(item, names)),
        Value::Object(members) => members.values().try_for_each(|member| check_schema(member, names)),
        _ => Ok(()),
    }
}
