//! Every tool that a request offers, in `tools` or in the course of its history.
//!
//! Templates list tools at the start of the prompt, so a change to that list would have the whole conversation computed
//! again. A tool that arrives later is therefore described at the place where it arrives.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::builtin::Builtin;
use super::{Form, Function, Spelling, Spellings, custom};
use crate::error::excerpt;
use crate::json::{Field, Object};
use crate::{ApiError, limits};

#[derive(Default)]
pub(crate) struct Catalog {
    /// By flat name.
    pub(super) tools: IndexMap<String, Tool>,
    /// What the template lists, in chat's form.
    listed: Vec<Value>,
    /// How many times the history has enabled or withdrawn a tool by reference. One reference can name many.
    changes: usize,
}

pub(super) struct Tool {
    pub(super) spelling: Spelling,
    /// The `function` of a tool in chat's form.
    function: Value,
    /// Whether the prompt has yet to describe it.
    is_deferred: bool,
    pub(super) is_withdrawn: bool,
    strict: bool,
}

impl Catalog {
    /// Deferred tools stay out of the list if the client has a way to load them.
    pub(crate) fn read(body: &Object) -> Result<Catalog, ApiError> {
        let mut catalog = Catalog::default();
        let Some(field) = body.get("tools") else { return Ok(catalog) };
        let entries = entries(&field)?;
        let tools = translate(&entries)?;
        let is_search = |entry: &Field| {
            entry.object().is_ok_and(|entry| entry.kind().starts_with("tool_search") && is_hosted(&entry))
        };
        let can_load = !entries.iter().any(is_search) && tools.iter().any(|tool| !tool.is_deferred);
        for mut tool in tools {
            tool.is_deferred &= can_load;
            catalog.listed.extend((!tool.is_deferred).then(|| tool.definition()));
            catalog.insert(tool, &field)?;
        }
        Ok(catalog)
    }

    /// Adds the tools that the history defines in the list `field`. Returns the text that tells the model of them.
    pub(crate) fn add_all(&mut self, field: &Field) -> Result<String, ApiError> {
        self.add(translate(&entries(field)?)?, field)
    }

    /// Adds or restores the tool that `entry` defines or names. Returns the text that tells the model of it.
    pub(crate) fn enable(&mut self, entry: &Field) -> Result<String, ApiError> {
        let holder = entry.object()?;
        if let Some(definition) = holder.get("definition") {
            definition.free_form()?;
            return self.add(translate(&[definition])?, entry);
        }
        let named = self.named_by(&holder.read("reference", Field::object)?.unwrap_or(holder))?;
        self.count_changes(named.len())?;
        Ok(announcement(named.into_iter().map(|index| self.tools[index].load()).collect()))
    }

    /// Withdraws the tools that `reference` names, or all. Returns the text that tells the model so.
    pub(crate) fn withdraw(&mut self, reference: Option<&Object>) -> Result<String, ApiError> {
        let all = 0..self.tools.len();
        let named: Vec<_> = reference.map_or_else(|| Ok(all.collect()), |reference| self.named_by(reference))?;
        self.count_changes(named.len())?;
        let lines = named.into_iter().filter_map(|index| {
            let (name, tool) = self.tools.get_index_mut(index)?;
            (!std::mem::replace(&mut tool.is_withdrawn, true))
                .then(|| format!("The tool {name} can no longer be called."))
        });
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }

    pub(crate) fn listed(&self) -> &[Value] {
        &self.listed
    }

    pub(crate) fn into_spellings(self) -> Spellings {
        Spellings(self.tools.into_iter().map(|(name, tool)| (name, tool.spelling)).collect())
    }

    fn count_changes(&mut self, count: usize) -> Result<(), ApiError> {
        self.changes += count;
        let message = || format!("The history loads or withdraws tools more than {} times.", limits::MESSAGES);
        if self.changes > limits::MESSAGES { Err(ApiError::bad_value("tools", message())) } else { Ok(()) }
    }

    /// The first tools are always listed, since a template explains calls only if it has some.
    fn add(&mut self, tools: Vec<Tool>, field: &Field) -> Result<String, ApiError> {
        let (are_first, mut lines) = (self.listed.is_empty(), Vec::new());
        for tool in tools {
            match are_first {
                true => self.listed.push(tool.definition()),
                false => lines.push(tool.function.to_string()),
            }
            self.insert(Tool { is_deferred: false, ..tool }, field)?;
        }
        Ok(announcement(lines))
    }

    fn insert(&mut self, tool: Tool, field: &Field) -> Result<(), ApiError> {
        let name = tool.spelling.flat();
        if self.tools.get(&name).is_some_and(|other| other.spelling.name != tool.spelling.name) {
            return Err(field.invalid(format_args!("has two tools that a model would both call `{}`", excerpt(&name))));
        }
        self.tools.insert(name, tool);
        if self.tools.len() > limits::TOOLS { Err(field.too_many(limits::TOOLS)) } else { Ok(()) }
    }
}

impl Tool {
    fn new(spelling: Spelling, description: Option<String>, parameters: Option<Value>, is_deferred: bool) -> Tool {
        let mut function = json!({"name": spelling.flat()});
        if let Some(description) = description {
            function["description"] = description.into();
        }
        if let Some(parameters) = parameters {
            function["parameters"] = parameters;
        }
        Tool { spelling, function, is_deferred, is_withdrawn: false, strict: false }
    }

    /// `None` for a tool that only the API's own servers could run, which the model does without.
    fn read(entry: Object, namespace: Option<&str>) -> Result<Option<Tool>, ApiError> {
        let kind = entry.read("type", Field::string)?.unwrap_or_else(|| "function".into());
        let (builtin, is_deferred) = (Builtin::of(&kind), entry.flag("defer_loading", false)?);
        if is_hosted(&entry) {
            return Ok(None);
        }
        let source = entry.get("function").or(entry.get("custom")).map_or(Ok(entry), |inner| inner.object())?;
        let schema = source.get("parameters").or(source.get("input_schema"));
        let schema = schema.map(|schema| schema.free_form_object().map(Value::from)).transpose()?;
        let mut description = source.read("description", Field::string)?;
        let name = || source.require("name")?.short_text(limits::TOOL_NAME_BYTES);
        let (name, form, parameters) = match builtin {
            Some(builtin) => {
                description.get_or_insert_with(|| builtin.description.into());
                let name = if builtin.form == Form::Function { name()? } else { kind };
                (name, builtin.form, schema.or(Some(builtin.parameters)))
            }
            // Anthropic calls a client's own function `custom`.
            None if kind == "custom" && schema.is_none() => (name()?, Form::Custom, Some(custom::parameters(&source)?)),
            None if kind == "function" || kind == "custom" => (name()?, Form::Function, schema),
            None if schema.is_some() && source.get("name").is_some() => (name()?, Form::Function, schema),
            None => return Ok(None),
        };
        let spelling = Spelling { name, namespace: namespace.map(String::from), form };
        let strict = source.flag("strict", false)?;
        Ok(Some(Tool { strict, ..Tool::new(spelling, description, parameters, is_deferred) }))
    }

    fn definition(&self) -> Value {
        json!({"type": "function", "function": self.function})
    }

    /// Its definition the first time, and its name after that.
    fn load(&mut self) -> String {
        self.is_withdrawn = false;
        if std::mem::take(&mut self.is_deferred) { self.function.to_string() } else { self.spelling.flat() }
    }

    pub(super) fn function(&self) -> Function {
        let none = || json!({"properties": {}, "additionalProperties": false});
        Function {
            name: self.spelling.flat(),
            parameters: self.function.get("parameters").cloned().unwrap_or_else(none),
            strict: self.strict,
        }
    }
}

fn entries<'a>(list: &Field<'a>) -> Result<Vec<Field<'a>>, ApiError> {
    list.free_form()?;
    list.list(limits::TOOLS)
}

/// A namespace gives a tool for each of its members, the first of which carries its description.
fn translate(entries: &[Field]) -> Result<Vec<Tool>, ApiError> {
    let mut tools = Vec::new();
    for entry in entries {
        let entry = entry.object()?;
        if entry.kind() != "namespace" {
            tools.extend(Tool::read(entry, None)?);
            continue;
        }
        let (name, first) = (entry.require("name")?.short_text(limits::TOOL_NAME_BYTES)?, tools.len());
        for member in entry.require("tools")?.list(limits::TOOLS)? {
            tools.extend(Tool::read(member.object()?, Some(&name))?);
        }
        let about = entry.read("description", Field::string)?.filter(|about| !about.is_empty());
        if let (Some(about), Some(Tool { function, .. })) = (about, tools.get_mut(first)) {
            let own = function["description"].as_str().unwrap_or_default();
            function["description"] = format!("{own}\n\nAbout all {name} tools: {about}").trim_start().into();
        }
    }
    Ok(tools)
}

/// Whether a tool that either side could run is meant for the server.
fn is_hosted(entry: &Object) -> bool {
    let environment = entry.get("environment").and_then(|environment| environment.object().ok());
    let is_ours = entry.get("execution").is_some_and(|runner| runner.one_of(&["client"]).is_ok());
    entry.kind().starts_with("tool_search") && !is_ours || environment.is_some_and(|place| place.kind() != "local")
}

fn announcement(lines: Vec<String>) -> String {
    if lines.is_empty() { String::new() } else { format!("These tools can now be called:\n{}", lines.join("\n")) }
}
