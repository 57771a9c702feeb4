//! JSON schemas as the grammar library is given them.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

/// Keywords whose value is a schema or a list of schemas.
const HOLDERS: [&str; 8] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"];
/// Keywords whose value maps names to schemas.
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// Calls `change` on `schema`, and then on each schema inside it. Data, such as a `const`, is left alone.
pub(crate) fn for_each_schema(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(list) => list.iter_mut().for_each(|schema| for_each_schema(schema, change)),
        Value::Object(schema) => {
            change(schema);
            for (keyword, value) in schema {
                match value {
                    Value::Object(map) if MAPS.contains(&keyword.as_str()) => {
                        map.values_mut().for_each(|schema| for_each_schema(schema, change));
                    }
                    _ if HOLDERS.contains(&keyword.as_str()) => for_each_schema(value, change),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// Fixes the white space of the JSON, since a model that may write any amount sometimes never stops.
pub(crate) fn with_layout(mut schema: Value, lenient: bool) -> Value {
    require_tags(&mut schema);
    let layout = json!({
        "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        "lenient": lenient, "coerce_one_of": lenient,
        // Without this, a model that sets out to write `\u00fc` can only end it as a control character.
        "json_allow_general_unicode_escapes": true,
    });
    if let Value::Object(schema) = &mut schema {
        schema.entry("x-guidance").or_insert(layout);
    }
    schema
}

/// Pydantic does not list a union's tag as required if it has a default, yet cannot read a value without it. With the
/// tag required, the branches exclude each other, so `anyOf` says as much as `oneOf`.
pub(crate) fn require_tags(schema: &mut Value) {
    let mut tags = HashSet::new();
    for_each_schema(schema, &mut |schema| {
        if let Some(discriminator) = schema.shift_remove("discriminator") {
            tags.extend(discriminator["propertyName"].as_str().map(str::to_owned));
            if !schema.contains_key("anyOf")
                && let Some(branches) = schema.shift_remove("oneOf")
            {
                schema.insert("anyOf".into(), branches);
            }
        }
    });
    for_each_schema(schema, &mut |schema| {
        let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let is_tag =
            |(name, own): &(&String, &Value)| tags.contains(*name) && own.get("const").or(own.get("enum")).is_some();
        for tag in properties.filter(is_tag).map(|(name, _)| json!(name)).collect::<Vec<_>>() {
            let required = schema.entry("required").or_insert(json!([])).as_array_mut();
            required
                .filter(|required| !required.contains(&tag))
                .into_iter()
                .for_each(|required| required.push(tag.clone()));
        }
    });
}
