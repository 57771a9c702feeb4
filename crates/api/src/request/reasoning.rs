//! How much a model may reason. Every API takes every spelling.

use serde_json::{Map, Value};

use crate::ApiError;
use crate::json::{Field, Object};

/// Above any word for an effort. Which words there are is the template's affair.
const EFFORT_BYTES: usize = 64;

/// Sets the template's `reasoning_effort` and `enable_thinking` from what `holder` says of them.
pub(crate) fn set_variables(holder: &Object, variables: &mut Map<String, Value>) -> Result<(), ApiError> {
    let effort = holder.get("reasoning_effort").or(nested(holder, "reasoning", "effort"));
    let effort = effort.or(nested(holder, "output_config", "effort"));
    let effort = effort.map(|effort| effort.short_text(EFFORT_BYTES)).transpose()?;
    let thinking = nested(holder, "thinking", "type").map(|kind| kind.string()).transpose()?;
    let enabled = thinking.map(|kind| kind != "disabled").or(effort.as_ref().map(|effort| effort != "none"));
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    variables.extend(enabled.map(|enabled| ("enable_thinking".into(), enabled.into())));
    Ok(())
}

/// The most tokens of reasoning. As in vLLM, -1 is no limit.
pub(crate) fn budget(body: &Object) -> Result<Option<usize>, ApiError> {
    let field = body.get("thinking_token_budget").or(nested(body, "thinking", "budget_tokens"));
    let field = field.or(nested(body, "reasoning", "max_tokens")).filter(|field| field.text() != "-1");
    field.map(|field| field.count(0..=usize::MAX)).transpose()
}

/// Other servers give these names to values that are not objects, which mean nothing here.
fn nested<'a>(holder: &Object<'a>, outer: &str, inner: &str) -> Option<Field<'a>> {
    holder.get(outer)?.object().ok()?.get(inner)
}
