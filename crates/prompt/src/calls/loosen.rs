//! A tool's schema is a hint unless it is `strict`, so what a grammar cannot enforce is left out of it.

use kvloom_api::Function;
use serde_json::{Map, Value, json};

use crate::grammar::for_each_schema;

/// The keywords that say which members and kinds of value there are.
const SHAPE: [&str; 12] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "$ref",
    "$defs",
    "definitions",
];

/// How much of a schema is given up. Each gives up more than the one before.
#[derive(Clone, Copy)]
pub(crate) enum Looseness {
    /// The look-aheads and look-behinds in patterns.
    LookArounds,
    Patterns,
    /// All but the shape.
    Limits,
    /// All but the names of the arguments.
    Values,
    Everything,
}

impl Looseness {
    pub(crate) const ALL: [Looseness; 5] =
        [Self::LookArounds, Self::Patterns, Self::Limits, Self::Values, Self::Everything];

    pub(crate) fn apply(self, function: &Function) -> Function {
        let mut function = function.clone();
        let schema = &mut function.parameters;
        match self {
            Self::LookArounds => for_each_schema(schema, &mut |schema| {
                if let Some(Value::String(pattern)) = schema.get_mut("pattern") {
                    *pattern = without_look_arounds(pattern);
                }
            }),
            Self::Patterns => for_each_schema(schema, &mut |schema| {
                schema.shift_remove("pattern");
                if schema.shift_remove("patternProperties").is_some() {
                    schema.shift_remove("additionalProperties");
                }
            }),
            Self::Limits => for_each_schema(schema, &mut keep_shape),
            Self::Values => {
                let names = schema["properties"].as_object().into_iter().flatten();
                let properties: Map<_, _> = names.map(|(name, _)| (name.clone(), json!({}))).collect();
                *schema =
                    json!({"properties": properties, "required": schema["required"].as_array().unwrap_or(&vec![])});
            }
            Self::Everything => *schema = json!({}),
        }
        function
    }
}

fn keep_shape(schema: &mut Map<String, Value>) {
    if schema.contains_key("patternProperties") {
        schema.shift_remove("additionalProperties");
    }
    schema.retain(|keyword, value| match (keyword.as_str(), value) {
        ("$ref", Value::String(target)) => target.starts_with('#'),
        // Older drafts have `"required": true` on a property, and a list of `items` for a tuple.
        ("required" | "enum", value) => value.as_array().is_some_and(|list| !list.is_empty()),
        ("items", value) => value.is_object(),
        (keyword, _) => SHAPE.contains(&keyword),
    });
}

/// Matches all that `pattern` does, and more.
fn without_look_arounds(pattern: &str) -> String {
    // `depth` counts the open groups from the outermost look-around inwards.
    let (mut kept, mut depth, mut in_class, mut is_escaped) = (String::new(), 0, false, false);
    for (at, c) in pattern.char_indices() {
        let is_operator = !is_escaped && !in_class;
        let starts_one = || ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| pattern[at..].starts_with(start));
        depth += usize::from(is_operator && c == '(' && (depth > 0 || starts_one()));
        kept.extend((depth == 0).then_some(c));
        depth -= usize::from(is_operator && c == ')' && depth > 0);
        in_class = if is_escaped { in_class } else { c == '[' || in_class && c != ']' };
        is_escaped = !is_escaped && c == '\\';
    }
    kept
}
