//! Which parts of a conversation a template can render, found by rendering samples.

use serde_json::{Map, Value, json};

use super::jinja::Program;

/// Stands in the place that a sample tests.
const PROBE: &str = "kvloom_probe";

pub(super) struct Support {
    /// It takes a message's content only as a list of parts, as those of some vision models do.
    pub(super) needs_parts: bool,
    /// It shows a first message of the role `system`.
    pub(super) system_role: bool,
    /// It knows OpenAI's newer name for the system role.
    pub(super) developer_role: bool,
    /// It reads earlier reasoning from a message's `thinking`.
    pub(super) thinking_field: bool,
    pub(super) tools: ToolList,
    /// It fails on a function that has no description.
    pub(super) needs_descriptions: bool,
    /// It shows a message's `tool_calls`.
    pub(super) calls: bool,
    /// It shows messages of the role `tool`.
    pub(super) results: bool,
}

/// Where a template takes the offered tools from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolList {
    Variable,
    /// JSON text in the system message's `tools`, as in Phi-4-mini.
    SystemField,
    Nowhere,
}

impl Support {
    pub(super) fn of(program: &Program) -> Support {
        let run = |messages: &Value, function: Option<Value>| {
            let tools = function.map(|function| ("tools".into(), json!([{"type": "function", "function": function}])));
            program.run(messages.clone(), Map::from_iter(tools), true).ok()
        };
        let shows = |messages: &Value, function| run(messages, function).is_some_and(|text| text.contains(PROBE));
        let parts = |text: &str| json!([{"type": "text", "text": text}]);
        let needs_parts = !shows(&json!([{"role": "user", "content": PROBE}]), None)
            && shows(&json!([{"role": "user", "content": parts(PROBE)}]), None);
        let content = |text: &str| if needs_parts { parts(text) } else { text.into() };
        let user = json!({"role": "user", "content": content("hi")});
        let question = json!([user]);

        let properties = json!({"x": {"type": "string", "description": "x"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["x"]});
        let function = |name: &str| Some(json!({"name": name, "description": "f", "parameters": parameters}));
        let tools = if shows(&question, function(PROBE)) {
            ToolList::Variable
        } else if shows(&json!([{"role": "system", "content": content(""), "tools": PROBE}, user]), None) {
            ToolList::SystemField
        } else {
            ToolList::Nowhere
        };
        // Mistral's templates take only ids of nine letters.
        let (id, undescribed) = ("abcdefghi", json!({"name": "f", "parameters": parameters}));
        let tool_loop = |argument: &str, result: &str| {
            let call = json!({"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": argument}}});
            json!([
                user,
                {"role": "assistant", "content": content(""), "tool_calls": [call]},
                {"role": "tool", "content": content(result), "tool_call_id": id, "name": "f"},
            ])
        };
        Support {
            needs_parts,
            system_role: shows(&json!([{"role": "system", "content": content(PROBE)}, user]), None),
            developer_role: program.source.contains("developer"),
            thinking_field: program.source.contains(".thinking"),
            tools,
            needs_descriptions: tools == ToolList::Variable && run(&question, Some(undescribed)).is_none(),
            calls: shows(&tool_loop(PROBE, "y"), function("f")),
            // A template that knows no tools may print any role, but its model has never seen this one.
            results: tools != ToolList::Nowhere && shows(&tool_loop("x", PROBE), function("f")),
        }
    }
}
