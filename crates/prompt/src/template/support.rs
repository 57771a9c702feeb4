//! Which parts of a conversation a template can render, found by rendering samples.

use serde_json::{Map, Value, json};

use super::jinja::Program;

/// Stands in the place that a sample tests.
const PROBE: &str = "kvloom_probe";

pub(super) struct Support {
    /// It takes a message's content only as a list of parts, as those of some vision models do.
    pub(super) needs_parts: bool,
    /// It shows a first message of the role `system`, or else none of the user's either.
    pub(super) system_role: bool,
    /// It shows system messages other than a first one.
    pub(super) later_system: bool,
    /// It takes two messages of one role in a row.
    pub(super) repeated_roles: bool,
    /// It takes a user's message straight after a tool's result.
    pub(super) user_after_result: bool,
    /// It knows OpenAI's newer name for the system role.
    pub(super) developer_role: bool,
    /// It reads earlier reasoning from a message's `thinking`.
    pub(super) thinking_field: bool,
    pub(super) tools: ToolList,
    /// It fails on a function that has no description.
    pub(super) needs_descriptions: bool,
    /// It shows a message's `tool_calls`.
    pub(super) calls: bool,
    /// It takes a call whose arguments are text that is not JSON.
    pub(super) text_arguments: bool,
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

/// Renders sample conversations. Each is `None` if the template refuses it.
#[derive(Clone, Copy)]
pub(super) struct Samples<'a> {
    pub(super) program: &'a Program,
    pub(super) needs_parts: bool,
}

impl Samples<'_> {
    fn message(self, role: &str, text: &str) -> Value {
        json!({"role": role, "content": if self.needs_parts { json!([{"type": "text", "text": text}]) } else { text.into() }})
    }

    fn run(self, messages: Vec<Value>, function: Option<Value>) -> Option<String> {
        let tools = function.map(|function| ("tools".into(), json!([{"type": "function", "function": function}])));
        self.program.run(messages.into(), Map::from_iter(tools), true).ok()
    }

    /// Whether it shows the message at `index`, of messages with these roles.
    fn shows_message(self, roles: &[&str], index: usize) -> bool {
        let message = |(at, role): (usize, &&str)| self.message(role, if at == index { PROBE } else { "hi" });
        shows(self.run(roles.iter().enumerate().map(message).collect(), None))
    }

    /// A question, a call of `f`, its result, and perhaps a `remark` of the user's.
    pub(super) fn tool_loop(self, arguments: &Value, result: &str, remark: Option<&str>) -> Option<String> {
        // Mistral's templates take only ids of nine letters.
        let (id, mut call, mut result) = ("abcdefghi", self.message("assistant", ""), self.message("tool", result));
        call["tool_calls"] = json!([{"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}]);
        (result["tool_call_id"], result["name"]) = (id.into(), "f".into());
        let remark = remark.map(|text| self.message("user", text));
        self.run([self.message("user", "hi"), call, result].into_iter().chain(remark).collect(), Some(function("f")))
    }
}

fn shows(rendered: Option<String>) -> bool {
    rendered.is_some_and(|text| text.contains(PROBE))
}

fn function(name: &str) -> Value {
    let properties = json!({"x": {"type": "string", "description": "x"}});
    json!({"name": name, "description": "f", "parameters": {"type": "object", "properties": properties, "required": ["x"]}})
}

impl Support {
    pub(super) fn of(program: &Program) -> Support {
        let takes = |needs_parts| Samples { program, needs_parts }.shows_message(&["user"], 0);
        let samples = Samples { program, needs_parts: !takes(false) && takes(true) };
        let (user, mut system) = (samples.message("user", "hi"), samples.message("system", ""));
        system["tools"] = PROBE.into();
        let tools = if shows(samples.run(vec![user.clone()], Some(function(PROBE)))) {
            ToolList::Variable
        } else if shows(samples.run(vec![system, user.clone()], None)) {
            ToolList::SystemField
        } else {
            ToolList::Nowhere
        };
        let undescribed = json!({"name": "f", "parameters": function("f")["parameters"]});
        let (developer_role, arguments) = (program.source.contains("developer"), json!({"x": "x"}));
        let roles = if developer_role { &["system", "developer"][..] } else { &["system"] };
        let shows_later = |role: &&str| {
            samples.shows_message(&["system", role, "user"], 1)
                && samples.shows_message(&["user", "assistant", role, "user"], 2)
        };
        Support {
            needs_parts: samples.needs_parts,
            system_role: samples.shows_message(&["system", "user"], 0) || !samples.shows_message(&["user"], 0),
            later_system: roles.iter().all(shows_later),
            repeated_roles: samples.shows_message(&["user", "user", "assistant", "assistant", "user"], 1),
            user_after_result: shows(samples.tool_loop(&arguments, "y", Some(PROBE))),
            developer_role,
            thinking_field: program.source.contains(".thinking"),
            tools,
            needs_descriptions: tools == ToolList::Variable && samples.run(vec![user], Some(undescribed)).is_none(),
            calls: shows(samples.tool_loop(&json!({"x": PROBE}), "y", None)),
            text_arguments: samples.tool_loop(&json!("x"), "y", None).is_some(),
            // A template that knows no tools may print any role, but its model has never seen this one.
            results: tools != ToolList::Nowhere && shows(samples.tool_loop(&arguments, PROBE, None)),
        }
    }
}
