//! `tool_choice`: which of a request's tools the reply may or must call.

use std::collections::BTreeSet;

use super::{Catalog, Tools, flat_name};
use crate::json::{Field, Object};
use crate::{ApiError, limits};

const MODES: [&str; 4] = ["auto", "none", "required", "any"];

impl Catalog {
    /// `None` if the reply is to call nothing.
    pub(crate) fn choose(&self, body: &Object) -> Result<Option<Tools>, ApiError> {
        let mut parallel = body.flag("parallel_tool_calls", true)?;
        let (mut mode, mut chosen) = ("auto", BTreeSet::from_iter(0..self.tools.len()));
        let field = body.get("tool_choice");
        if let Some(field) = field.as_ref().filter(|field| field.is_string()) {
            mode = field.one_of(&MODES)?;
        } else if let Some(field) = &field {
            let choice = field.object()?;
            parallel &= !choice.flag("disable_parallel_tool_use", false)?;
            let kind = choice.require("type")?;
            if let Ok(kind) = kind.one_of(&MODES) {
                mode = kind;
            } else if kind.string()? == "allowed_tools" {
                let allowed = choice.read("allowed_tools", Field::object)?.unwrap_or(choice);
                mode = allowed.read("mode", |mode| mode.one_of(&MODES))?.unwrap_or(mode);
                chosen.clear();
                for reference in allowed.require("tools")?.list(limits::TOOLS)? {
                    chosen.extend(self.named_by(&reference.object()?)?);
                }
            } else {
                (mode, parallel, chosen) = ("required", false, self.named_by(&choice)?.into_iter().collect());
            }
        }
        let tools =
            chosen.into_iter().map(|index| &self.tools[index]).filter(|tool| !tool.is_withdrawn && mode != "none");
        let tools = Tools {
            functions: tools.map(|tool| tool.function()).collect(),
            required: matches!(mode, "required" | "any"),
            parallel,
        };
        match field {
            Some(field) if tools.required && tools.functions.is_empty() => {
                Err(field.invalid("asks for a call that `tools` does not offer; hosted tools cannot be called here"))
            }
            _ => Ok((!tools.functions.is_empty()).then_some(tools)),
        }
    }

    /// The places of the tools that a reference means. It names a tool or a namespace, or has a built-in tool's type.
    pub(super) fn named_by(&self, reference: &Object) -> Result<Vec<usize>, ApiError> {
        let inner = reference.get("function").or(reference.get("custom")).map(|inner| inner.object()).transpose()?;
        let (kind, holder) = (reference.kind(), inner.as_ref().unwrap_or(reference));
        let name = match holder.get("name").is_some() || matches!(kind.as_str(), "function" | "custom" | "tool") {
            true => flat_name(holder)?,
            false => holder.read("tool_name", Field::string)?.unwrap_or_else(|| kind.clone()),
        };
        if let Some(index) = self.tools.get_index_of(&name).filter(|_| kind != "namespace") {
            return Ok(vec![index]);
        }
        let is_meant = |&index: &usize| match (kind.as_str(), &self.tools[index].spelling) {
            ("namespace", spelling) => spelling.namespace.as_ref() == Some(&name),
            (_, spelling) => spelling.name == name,
        };
        Ok((0..self.tools.len()).filter(is_meant).collect())
    }
}
