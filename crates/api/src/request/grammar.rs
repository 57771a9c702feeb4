//! Structured output: the many spellings of "the reply must have this form".

use serde::Serialize;
use serde_json::{Value, json};

use crate::json::{Field, Object};
use crate::{ApiError, limits};

/// Serialized, it is vLLM's `structured_outputs`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grammar {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    /// Not empty.
    Choice(Vec<String>),
    /// In Lark's notation, or GBNF.
    #[serde(rename = "grammar")]
    Rules(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Structure {
    pub grammar: Grammar,
    /// The field that asked for it, for error messages.
    pub param: &'static str,
}

type Reader = fn(&Field) -> Result<Option<Grammar>, ApiError>;

/// Any API takes any spelling.
const SPELLINGS: [(&str, Reader); 9] = [
    ("response_format", format),
    ("output_format", format),
    ("text", nested_format),
    ("output_config", nested_format),
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", rules),
];

impl Structure {
    pub(crate) fn read(body: &Object) -> Result<Option<Structure>, ApiError> {
        Ok(only(body, &SPELLINGS)?.map(|(param, grammar)| Structure { grammar, param }))
    }
}

/// The one field that asks for a grammar.
fn only(holder: &Object, readers: &[(&'static str, Reader)]) -> Result<Option<(&'static str, Grammar)>, ApiError> {
    let mut found = None;
    for &(name, read) in readers {
        if let Some(field) = holder.get(name).filter(|field| !matches!(field.text(), "false" | r#""""#))
            && let Some(grammar) = read(&field)?
            && let Some((first, _)) = found.replace((name, grammar))
        {
            return Err(field.invalid(format_args!("cannot be used with `{first}`")));
        }
    }
    Ok(found)
}

fn structured_outputs(field: &Field) -> Result<Option<Grammar>, ApiError> {
    let readers: [(&str, Reader); 6] = [
        ("json", schema),
        ("json_object", any_object),
        ("regex", regex),
        ("choice", choice),
        ("grammar", rules),
        ("structural_tag", |field| Err(field.invalid("is not supported"))),
    ];
    Ok(only(&field.object()?, &readers)?.map(|(_, grammar)| grammar))
}

fn nested_format(field: &Field) -> Result<Option<Grammar>, ApiError> {
    if field.is_string() { Ok(None) } else { Ok(field.object()?.read("format", format)?.flatten()) }
}

fn format(field: &Field) -> Result<Option<Grammar>, ApiError> {
    let format = field.object()?;
    match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
        "text" => Ok(None),
        "json_object" => any_object(field),
        // Chat nests the schema one level deeper than responses and messages.
        _ => schema(&format.read("json_schema", Field::object)?.unwrap_or(format).require("schema")?),
    }
}

fn any_object(_: &Field) -> Result<Option<Grammar>, ApiError> {
    Ok(Some(Grammar::Json(json!({"type": "object"}))))
}

/// As in vLLM, a schema may come as JSON in a string.
fn schema(field: &Field) -> Result<Option<Grammar>, ApiError> {
    let schema = match field.free_form()? {
        Value::String(text) => {
            serde_json::from_str(&text).map_err(|error| field.invalid(format!("is not JSON: {error}")))?
        }
        Value::Bool(true) => json!({}),
        schema => schema,
    };
    if schema.is_object() { Ok(Some(Grammar::Json(schema))) } else { Err(field.wrong_type("a JSON schema")) }
}

fn regex(field: &Field) -> Result<Option<Grammar>, ApiError> {
    Ok(Some(Grammar::Regex(field.short_text(limits::FREE_FORM_BYTES)?)))
}

fn rules(field: &Field) -> Result<Option<Grammar>, ApiError> {
    Ok(Some(Grammar::Rules(field.short_text(limits::FREE_FORM_BYTES)?)))
}

fn choice(field: &Field) -> Result<Option<Grammar>, ApiError> {
    match serde_json::from_value::<Vec<String>>(field.free_form()?) {
        Ok(choices) if !choices.is_empty() => Ok(Some(Grammar::Choice(choices))),
        _ => Err(field.wrong_type("a list of one or more strings")),
    }
}
