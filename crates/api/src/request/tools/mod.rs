//! Tools and their calls, which chat, responses and messages each spell their own way.
//!
//! A model sees only functions with flat names and JSON arguments. The [`Catalog`] turns every other kind of tool into
//! one, and keeps the [`Spellings`] by which a reply gives a call back in the client's terms.

mod builtin;
mod catalog;
mod choice;
mod custom;
mod spelling;

use serde_json::{Value, json};

pub(crate) use self::builtin::CallItem;
pub(crate) use self::catalog::Catalog;
pub(crate) use self::custom::CustomInput;
pub(crate) use self::spelling::{Form, Spelling, Spellings, flat_name};
use crate::ApiError;
use crate::json::{Field, Object};

/// The functions that a reply may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tools {
    /// Not empty.
    pub functions: Vec<Function>,
    /// Whether the reply must be a call.
    pub required: bool,
    /// Whether it may make several.
    pub parallel: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub name: String,
    /// A JSON schema of its arguments.
    pub parameters: Value,
    /// Whether the client would rather be refused than have the schema loosened.
    pub strict: bool,
}

/// An earlier call, as templates read it.
pub(crate) fn past_call(id: Option<String>, name: String, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

/// An earlier call of a function, whose `arguments` are in the field of that name.
pub(crate) fn past_function_call(id: Option<String>, call: &Object, arguments: &str) -> Result<Value, ApiError> {
    Ok(past_call(id, flat_name(call)?, past_arguments(call.get(arguments))?))
}

/// An earlier call of a custom tool, as the model wrote it.
pub(crate) fn past_custom_call(id: Option<String>, call: &Object) -> Result<Value, ApiError> {
    Ok(past_call(id, flat_name(call)?, json!({custom::ARGUMENT: call.require("input")?.string()?})))
}

/// Templates expect arguments parsed, even if the wire has them in a string.
pub(crate) fn past_arguments(field: Option<Field>) -> Result<Value, ApiError> {
    Ok(match field.as_ref().map(Field::free_form).transpose()?.unwrap_or_else(|| json!({})) {
        Value::String(text) if text.is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        arguments => arguments,
    })
}
