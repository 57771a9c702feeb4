//! A request's reasoning effort, for templates that read it and for those that do not.

use serde_json::{Map, Value};

use super::ReplyFormat;

pub(super) const VARIABLE: &str = "reasoning_effort";

/// Each effort, the nearest of the three that every template with efforts knows, and its budget of tokens.
const EFFORTS: [(&str, &str, Option<usize>); 7] = [
    ("none", "low", Some(0)),
    ("minimal", "low", Some(128)),
    ("low", "low", Some(1024)),
    ("medium", "medium", Some(4096)),
    ("high", "high", None),
    ("xhigh", "high", None),
    ("max", "high", None),
];

fn asked(variables: &Map<String, Value>) -> Option<(&'static str, &'static str, Option<usize>)> {
    let asked = variables.get(VARIABLE)?;
    EFFORTS.into_iter().find(|&(effort, ..)| asked == effort)
}

impl ReplyFormat {
    /// Puts the variables that steer reasoning in the terms of the template, whose text is `source`.
    pub(crate) fn translate(&self, source: &str, variables: &mut Map<String, Value>) {
        if let Some((effort, nearest, _)) = asked(variables)
            && !['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{effort}{quote}")))
        {
            variables.insert(VARIABLE.into(), nearest.into());
        }
        if let Some((thinking, is_on)) = self.thinking.zip(variables.get("enable_thinking").cloned()) {
            variables.entry(thinking.switch).or_insert(is_on);
        }
    }

    /// The most tokens of reasoning that the effort allows, if the template cannot pass it on to the model.
    pub(crate) fn effort_budget(&self, variables: &Map<String, Value>) -> Option<usize> {
        asked(variables)?.2.filter(|&budget| budget == 0 || !self.takes_effort)
    }
}
