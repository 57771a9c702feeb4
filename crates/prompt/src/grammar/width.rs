//! Refuses grammars that would take too long or too much stack to compile. The library's work is quadratic in an object's
//! properties, and cubic if their number is constrained, and it recurses for each rule or definition that another names.

use std::collections::HashSet;

use kvloom_api::Grammar;
use serde_json::Value;

/// Different names in one schema. They are counted over the whole, since `allOf` can join objects.
const MAX_PROPERTIES: usize = 5000;
/// In an object with `minProperties` or `maxProperties`.
const MAX_COUNTED_PROPERTIES: usize = 256;
/// The rules of a grammar, or the different targets of a schema's `$ref`s.
const MAX_DEFINITIONS: usize = 2000;
/// The `?` and `*` in one line of a grammar, whose cost in a terminal is quadratic.
const MAX_OPTIONAL_PARTS: usize = 1000;

/// What a schema names.
#[derive(Default)]
struct Names<'a> {
    properties: HashSet<&'a str>,
    definitions: HashSet<&'a str>,
}

/// Whether a line of Lark or GBNF may start a rule.
fn is_definition(line: &&str) -> bool {
    line.contains(':') && !line.trim_start().starts_with(['"', '|', '#', '/'])
}

pub(super) fn check(grammar: &Grammar) -> Result<(), String> {
    match grammar {
        Grammar::Json(schema) => check_properties(schema),
        Grammar::Rules(rules) if rules.split(['\n', '\r']).filter(is_definition).count() > MAX_DEFINITIONS => {
            Err(format!("a grammar may have at most {MAX_DEFINITIONS} rules"))
        }
        Grammar::Rules(rules)
            if rules
                .lines()
                .any(|line| !line.contains("%json") && line.matches(['?', '*']).count() > MAX_OPTIONAL_PARTS) =>
        {
            Err(format!("a line of a grammar may have at most {MAX_OPTIONAL_PARTS} optional parts"))
        }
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
    check_schema(schema, &mut Names::default())
}

fn check_schema<'a>(schema: &'a Value, names: &mut Names<'a>) -> Result<(), String> {
    let properties = schema["properties"].as_object();
    names.properties.extend(properties.into_iter().flatten().map(|(name, _)| name.as_str()));
    names.properties.extend(schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
    if names.properties.len() > MAX_PROPERTIES {
        return Err(format!("a schema may name at most {MAX_PROPERTIES} properties"));
    }
    names.definitions.extend(schema["$ref"].as_str());
    if names.definitions.len() > MAX_DEFINITIONS {
        return Err(format!("a schema may refer to at most {MAX_DEFINITIONS} definitions"));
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
