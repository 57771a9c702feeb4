//! The client's name and form for each function that the model knows by a flat name.

use std::collections::HashMap;

use super::CallItem;
use crate::ApiError;
use crate::json::{Field, Object};

/// The namespace in which OpenAI keeps the tools that have none.
const DEFAULT_NAMESPACE: &str = "functions";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Spelling {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// A call has JSON arguments.
    Function,
    /// A call has free text.
    Custom,
    /// In the Responses API, a call is an item of the tool's own type.
    Item(&'static CallItem),
}

impl Spelling {
    pub(super) fn flat(&self) -> String {
        flatten(self.namespace.as_deref(), &self.name)
    }
}

/// By flat name.
#[derive(Default)]
pub(crate) struct Spellings(pub(super) HashMap<String, Spelling>);

impl Spellings {
    pub(crate) fn of(&self, flat_name: &str) -> Spelling {
        let plain = || Spelling { name: flat_name.into(), namespace: None, form: Form::Function };
        self.0.get(flat_name).cloned().unwrap_or_else(plain)
    }
}

/// The model's name for the tool that a call or a reference names by `name` and perhaps `namespace`.
pub(crate) fn flat_name(holder: &Object) -> Result<String, ApiError> {
    let namespace = holder.read("namespace", Field::string)?;
    Ok(flatten(namespace.as_deref(), &holder.require("name")?.string()?))
}

fn flatten(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | DEFAULT_NAMESPACE) => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.strip_suffix("__").unwrap_or(namespace)),
    }
}
