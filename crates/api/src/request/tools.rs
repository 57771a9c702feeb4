//! Tools and their calls, which chat, responses and messages each spell their own way.

use serde_json::{Map, Value, json};

use crate::error::excerpt;
use crate::json::{Field, Object, to_json};
use crate::{ApiError, limits};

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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// As OpenAI's APIs carry them: JSON in a string.
    pub(crate) fn arguments_text(&self) -> String {
        to_json(&self.arguments)
    }
}

/// The request's tools in chat's form, which is the one that templates read.
pub(crate) fn definitions(body: &Object) -> Result<Vec<Value>, ApiError> {
    let Some(field) = body.get("tools") else { return Ok(Vec::new()) };
    field.free_form()?;
    field.list(limits::TOOLS)?.iter().map(definition).collect()
}

fn definition(field: &Field) -> Result<Value, ApiError> {
    let tool = field.object()?;
    // Anthropic calls a client's own tool `custom`; OpenAI's `custom` takes free text.
    let own = if tool.get("input_schema").is_some() { "custom" } else { "function" };
    if let Some(kind) = tool.get("type").filter(|kind| kind.one_of(&[own]).is_err()) {
        return Err(kind.invalid(format_args!("is {}, but only functions are supported", excerpt(kind.text()))));
    }
    let source = tool.read("function", Field::object)?.unwrap_or(tool);
    let mut function = json!({"name": source.require("name")?.short_text(limits::TOOL_NAME_BYTES)?});
    if let Some(description) = source.read("description", Field::string)? {
        function["description"] = description.into();
    }
    if let Some(parameters) = source.get("parameters").or(source.get("input_schema")) {
        function["parameters"] = parameters.free_form_object()?.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

impl Tools {
    /// `None` if the reply is to call nothing.
    pub(crate) fn read(body: &Object, definitions: &[Value]) -> Result<Option<Tools>, ApiError> {
        let function = |definition: &Value| Function {
            name: definition["function"]["name"].as_str().unwrap_or_default().to_owned(),
            parameters: definition["function"]
                .get("parameters")
                .cloned()
                .unwrap_or_else(|| json!({"properties": {}, "additionalProperties": false})),
        };
        let (functions, parallel) =
            (definitions.iter().map(function).collect(), body.flag("parallel_tool_calls", true)?);
        let mut tools = Tools { functions, required: false, parallel };
        if let Some(choice) = body.get("tool_choice") {
            tools.choose(&choice)?;
            if tools.required && tools.functions.is_empty() {
                return Err(choice.invalid("asks for a call that `tools` does not offer"));
            }
        }
        Ok((!tools.functions.is_empty()).then_some(tools))
    }

    fn choose(&mut self, field: &Field) -> Result<(), ApiError> {
        let choice = if field.is_string() { Object::default() } else { field.object()? };
        self.parallel &= !choice.flag("disable_parallel_tool_use", false)?;
        match choice
            .get("type")
            .as_ref()
            .unwrap_or(field)
            .one_of(&["auto", "none", "required", "any", "function", "tool"])?
        {
            "auto" => {}
            "none" => self.functions.clear(),
            "required" | "any" => self.required = true,
            _ if field.is_string() => return Err(field.wrong_type("an object that names the tool")),
            _ => {
                let name = choice.read("function", Field::object)?.unwrap_or(choice).require("name")?.string()?;
                self.functions.retain(|function| function.name == name);
                (self.required, self.parallel) = (true, false);
            }
        }
        Ok(())
    }
}

/// An earlier call, as templates read it. They expect the arguments parsed, even if the wire has them in a string.
pub(crate) fn past_call(id: Option<Field>, function: &Object, arguments: &str) -> Result<Value, ApiError> {
    let arguments = match function.read(arguments, Field::free_form)?.unwrap_or_else(|| json!({})) {
        Value::String(text) if text.is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        arguments => arguments,
    };
    let (id, name) = (id.as_ref().map(Field::string).transpose()?, function.require("name")?.string()?);
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}
