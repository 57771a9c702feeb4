//! The notations whose arguments are a JSON object.

use kvloom_api::{Function, Tools};
use serde_json::{Value, json};

use super::rules::{Rules, quoted};
use super::{Cursor, Notation, PartialCall, Stop, literal};
use crate::template::to_json;

/// `{"name": "f", "arguments": {"x": 1}}`
pub(super) struct Object {
    pub(super) arguments_key: &'static str,
}

impl Notation for Object {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        text.expect("{")?;
        literal::items(text, "}", "{}", &mut String::new(), |text, unused| {
            let key = literal::string(text)?.ok_or(Stop::Invalid)?;
            text.expect(":")?;
            call.is_evident |= matches!(key.as_str(), "name" | "arguments" | "parameters");
            match key.as_str() {
                "name" if call.name.is_empty() => {
                    let quote = literal::opening_quote(text)?.ok_or(Stop::Invalid)?;
                    let (name, outcome) = literal::contents(text, quote);
                    call.name(&name, outcome, tools).map(drop)
                }
                "arguments" | "parameters" if !call.is_whole => read_arguments(text, call),
                _ => literal::read(text, unused),
            }
        })?;
        if !call.is_whole {
            call.arguments.push_str("{}");
        }
        if call.name.is_empty() { Err(Stop::Invalid) } else { Ok(()) }
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        format!("{}{}}}", self.head(name), to_json(arguments))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        format!(r#"{} {} "}}""#, quoted(&self.head(&function.name)), rules.json_arguments(function))
    }

    fn any_call(&self, rules: &mut Rules, tools: &Tools) -> Option<String> {
        let heads: Vec<_> = tools.functions.iter().map(|function| quoted(&self.head(&function.name))).collect();
        Some(format!(r#"{} {} "}}""#, rules.define(&heads.join("\n  | ")), rules.json(json!({"type": "object"}))))
    }
}

impl Object {
    fn head(&self, name: &str) -> String {
        format!(r#"{{"name": {}, "{}": "#, Value::from(name), self.arguments_key)
    }
}

/// Some models put the object in a string, or write `null` for an empty one.
fn read_arguments(text: &mut Cursor, call: &mut PartialCall) -> Result<(), Stop> {
    if text.peek()? == '{' {
        literal::read(text, &mut call.arguments)?;
    } else if let Some(string) = literal::string(text)? {
        let object = serde_json::from_str::<Value>(&string).ok().filter(Value::is_object);
        call.arguments = object.map_or(string, |object| object.to_string());
    } else if text.take("null")? || text.take("None")? {
        call.arguments.push_str("{}");
    } else {
        return Err(Stop::Invalid);
    }
    call.is_whole = true;
    Ok(())
}

/// `f[ARGS]{"x": 1}`
pub(super) struct NameThenJson {
    pub(super) separator: &'static str,
}

impl Notation for NameThenJson {
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop> {
        call.name_before(self.separator, text, tools)?;
        read_arguments(text, call)
    }

    fn write(&self, name: &str, arguments: &Value) -> String {
        format!("{name}{}{}", self.separator, to_json(arguments))
    }

    fn rule(&self, rules: &mut Rules, function: &Function) -> String {
        format!("{} {} {}", quoted(&function.name), rules.markup(self.separator), rules.json_arguments(function))
    }

    fn markers(&self) -> &'static str {
        self.separator
    }
}
