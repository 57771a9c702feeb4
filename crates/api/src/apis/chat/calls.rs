//! Chat's `tool_calls`, whole and in pieces.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::request::tools::{CustomInput, Form, Spellings};
use crate::{CallDelta, Header, Output};

pub(super) struct Calls {
    spellings: Spellings,
    /// For each choice that is in the middle of a custom tool's call: that call's index, and its text.
    open: HashMap<usize, (usize, CustomInput)>,
}

impl Calls {
    pub(super) fn new(spellings: Spellings) -> Calls {
        Calls { spellings, open: HashMap::new() }
    }

    pub(super) fn whole(&self, header: &Header, output: &Output) -> Vec<Value> {
        let call = |call: &CallDelta| match self.is_custom(call) {
            true => entry(header, output, call, true, &CustomInput::of(&call.arguments)),
            false => entry(header, output, call, false, &call.arguments),
        };
        output.calls.iter().map(call).collect()
    }

    pub(super) fn deltas(&mut self, header: &Header, output: &Output) -> Vec<Value> {
        let mut entries = Vec::new();
        for call in &output.calls {
            if call.name.is_some() {
                entries.extend(self.close(output.index));
            }
            if self.is_custom(call) {
                self.open.insert(output.index, (call.index, CustomInput::default()));
            }
            entries.push(match self.open.get_mut(&output.index) {
                Some((_, input)) => entry(header, output, call, true, &input.push(&call.arguments)),
                None => entry(header, output, call, false, &call.arguments),
            });
        }
        if output.finish.is_some() {
            entries.extend(self.close(output.index));
        }
        entries
    }

    fn is_custom(&self, call: &CallDelta) -> bool {
        call.name.as_ref().is_some_and(|name| self.spellings.of(name).form == Form::Custom)
    }

    fn close(&mut self, choice: usize) -> Option<Value> {
        let (index, input) = self.open.remove(&choice)?;
        Some(input.finish())
            .filter(|rest| !rest.is_empty())
            .map(|rest| json!({"index": index, "custom": {"input": rest}}))
    }
}

/// Only a call's first entry has its id, type and name, since clients join the strings of its entries.
fn entry(header: &Header, output: &Output, call: &CallDelta, is_custom: bool, text: &str) -> Value {
    let (kind, member) = if is_custom { ("custom", "input") } else { ("function", "arguments") };
    let (index, id) = (call.index, header.call_id(output.index, call.index));
    match &call.name {
        Some(name) => json!({"index": index, "id": id, "type": kind, kind: {"name": name, member: text}}),
        None => json!({"index": index, kind: {member: text}}),
    }
}
