//! As much of JSON Schema as notations other than JSON need.

use std::collections::HashSet;

use kvloom_api::Function;
use serde_json::{Value, json};

/// A schema that names more than this through `anyOf`, `oneOf` and `$ref` is not enforced.
const MAX_BRANCHES: usize = 256;
static ANY: Value = Value::Bool(true);

/// A part of a function's schema.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    own: &'a Value,
    root: &'a Value,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind<'a> {
    Any,
    Constant(&'a Value),
    String,
    Integer,
    Number,
    Boolean,
    Null,
    Array,
    Object,
}

impl Kind<'_> {
    pub(super) fn is_text(self) -> bool {
        matches!(self, Kind::String | Kind::Constant(Value::String(_)))
    }
}

const TYPES: [(&str, Kind); 7] = [
    ("string", Kind::String),
    ("integer", Kind::Integer),
    ("number", Kind::Number),
    ("boolean", Kind::Boolean),
    ("null", Kind::Null),
    ("array", Kind::Array),
    ("object", Kind::Object),
];

impl<'a> Schema<'a> {
    pub(super) fn of_arguments(function: &'a Function) -> Schema<'a> {
        let root = Schema { own: &function.parameters, root: &function.parameters };
        root.target().unwrap_or(root)
    }

    fn part(self, own: &'a Value) -> Schema<'a> {
        Schema { own: if own.is_object() { own } else { &ANY }, ..self }
    }

    fn target(self) -> Option<Schema<'a>> {
        Some(self.part(self.root.pointer(self.own["$ref"].as_str()?.strip_prefix('#')?)?))
    }

    pub(super) fn any(self) -> Schema<'a> {
        self.part(&ANY)
    }

    pub(super) fn address(self) -> *const Value {
        self.own
    }

    pub(super) fn items(self) -> Schema<'a> {
        self.part(&self.own["items"])
    }

    pub(super) fn property(self, key: &str) -> Schema<'a> {
        self.part(&self.own["properties"][key])
    }

    /// Each with its key, and whether it is required.
    pub(super) fn properties(self) -> Vec<(&'a str, Schema<'a>, bool)> {
        let required: HashSet<_> =
            self.own["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let properties = self.own["properties"].as_object().into_iter().flatten();
        properties.map(|(key, own)| (key.as_str(), self.part(own), required.contains(key.as_str()))).collect()
    }

    /// Of the members that `properties` does not name, unless there may be none.
    pub(super) fn other_values(self) -> Option<Schema<'a>> {
        Some(&self.own["additionalProperties"]).filter(|&values| values != false).map(|values| self.part(values))
    }

    /// `minItems` and `maxItems`, or the same for `Length`.
    pub(super) fn bounds(self, of: &str) -> (u64, Option<u64>) {
        (self.own[format!("min{of}")].as_u64().unwrap_or(0), self.own[format!("max{of}")].as_u64())
    }

    pub(super) fn pattern(self) -> Option<&'a str> {
        self.own["pattern"].as_str()
    }

    pub(super) fn is_free_text(self) -> bool {
        self.pattern().is_none() && self.bounds("Length") == (0, None)
    }

    /// The kinds of value that fit, each with the schema that says more of it. Never empty.
    pub(super) fn alternatives(self) -> Vec<(Kind<'a>, Schema<'a>)> {
        let (mut found, mut seen, mut waiting) = (Vec::new(), HashSet::new(), vec![self]);
        while let Some(schema) = waiting.pop() {
            let own = schema.own;
            if !seen.insert(schema.address()) {
                continue;
            } else if seen.len() + waiting.len() > MAX_BRANCHES {
                return vec![(Kind::Any, self.any())];
            }
            let list =
                |key: &str| own.get(key).map(|list| list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice));
            if let Some(values) = own.get("const").map(std::slice::from_ref).or(list("enum")) {
                found.extend(values.iter().map(|value| (Kind::Constant(value), schema)));
            } else if let Some(target) = schema.target() {
                waiting.push(target);
            } else if let Some(names) = list("type") {
                let named = TYPES.iter().filter(|(name, _)| names.iter().any(|given| given == name));
                found.extend(named.map(|&(_, kind)| (kind, schema)));
            } else if let Some(branches) =
                list("anyOf").or(list("oneOf")).or(list("allOf").filter(|all| all.len() == 1))
            {
                waiting.extend(branches.iter().rev().map(|branch| self.part(branch)));
            } else {
                found.push((if own["properties"].is_object() { Kind::Object } else { Kind::Any }, schema));
            }
        }
        if found.is_empty() { vec![(Kind::Any, self.any())] } else { found }
    }

    pub(super) fn takes_text(self) -> bool {
        self.alternatives().into_iter().any(|(kind, _)| kind.is_text() || kind == Kind::Any)
    }

    pub(super) fn takes_kind_of(self, value: &Value) -> bool {
        self.alternatives().into_iter().any(|(kind, _)| match kind {
            Kind::Any => true,
            Kind::Constant(constant) => constant == value,
            Kind::String => value.is_string(),
            Kind::Integer | Kind::Number => value.is_number(),
            Kind::Boolean => value.is_boolean(),
            Kind::Null => value.is_null(),
            Kind::Array => value.is_array(),
            Kind::Object => value.is_object(),
        })
    }

    /// A schema that stands alone and says the same, narrowed to `kind`.
    pub(super) fn detached(self, kind: Kind) -> Value {
        let mut own = if self.own.is_object() { self.own.clone() } else { json!({}) };
        if let Some((name, _)) = TYPES.iter().find(|(_, known)| *known == kind) {
            own["type"] = (*name).into();
        }
        if rebase(&mut own) {
            let mut root = self.root.clone();
            rebase(&mut root);
            own["$defs"] = json!({"root": root});
        }
        own
    }
}

/// Points each `$ref` into a copy of the root. Returns whether there was any.
fn rebase(schema: &mut Value) -> bool {
    let mut found = false;
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && let Some(path) = target.strip_prefix('#')
    {
        (*target, found) = (format!("#/$defs/root{path}"), true);
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| found |= rebase(item)),
        Value::Object(members) => members.values_mut().for_each(|member| found |= rebase(member)),
        _ => {}
    }
    found
}
