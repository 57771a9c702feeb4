//! How a model is told of tools, and how it writes a call.

use kvloom_api::{Grammar, Tools};
use serde_json::{Map, Value, json};

use crate::grammar::with_layout;

pub(crate) const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// JSON between [`CALL_TAGS`], anywhere in the reply: Hermes, Qwen, and any model that [`teach`] is used on.
    Tagged,
    /// The reply is one JSON object, with `parameters` for `arguments`.
    Llama,
    /// The reply is a special token and a JSON list.
    Mistral,
}

impl Dialect {
    pub(crate) fn of(template: &str) -> Dialect {
        let signs = [(CALL_TAGS[0], Dialect::Tagged), ("[TOOL_CALLS]", Dialect::Mistral), ("ipython", Dialect::Llama)];
        signs.into_iter().find(|(sign, _)| template.contains(sign)).map_or(Dialect::Tagged, |(_, dialect)| dialect)
    }

    /// Replies that are nothing but calls whose arguments fit their schemas.
    pub(crate) fn calls_only(self, tools: &Tools) -> Grammar {
        let key = if self == Dialect::Llama { "parameters" } else { "arguments" };
        let calls = tools.functions.iter().map(|function| {
            let mut schema = function.parameters.clone();
            schema["type"] = "object".into();
            // Tools' schemas are written as hints, so a keyword that cannot be enforced is no error.
            let schema = with_layout(schema, true);
            format!("{} %json {schema} \"}}\"", json!(format!("{{\"name\": {}, \"{key}\": ", json!(function.name))))
        });
        let [open, close] = CALL_TAGS;
        let start = match (self, tools.parallel) {
            (Dialect::Llama, _) => "call".to_owned(),
            (Dialect::Mistral, false) => r#""[" call "]""#.to_owned(),
            (Dialect::Mistral, true) => r#""[" call (", " call)* "]""#.to_owned(),
            (_, false) => format!(r#""{open}\n" call "\n{close}""#),
            (_, true) => format!(r#""{open}\n" call "\n{close}" ("\n{open}\n" call "\n{close}")*"#),
        };
        Grammar::Rules(format!("start: {start}\ncall: {}\n", calls.collect::<Vec<_>>().join("\n  | ")))
    }
}

/// For a template that knows nothing of tools: writes them, the calls and their results into plain messages.
pub(crate) fn teach(messages: &mut Vec<Map<String, Value>>, tools: &[Value], takes_parts: bool) {
    let [open, close] = CALL_TAGS;
    for message in messages.iter_mut() {
        let calls = message.shift_remove("tool_calls").unwrap_or_default();
        for call in calls.as_array().into_iter().flatten() {
            let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
            let gap = if message["content"] == "" { "" } else { "\n" };
            wrap(message, "", &format!("{gap}{open}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{close}"));
        }
        if message["role"] == "tool" {
            message["role"] = "user".into();
            wrap(message, "<tool_response>\n", "\n</tool_response>");
        }
    }
    if tools.is_empty() {
        return;
    }
    if messages.first().is_none_or(|first| first["role"] != "system") {
        let content = if takes_parts { json!([]) } else { json!("") };
        messages.insert(0, Map::from_iter([("role".into(), "system".into()), ("content".into(), content)]));
    }
    let gap = if messages[0]["content"] == "" { "" } else { "\n\n" };
    let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let lesson = format!(
        "{gap}You can call these functions:\n{list}\nTo call one, reply in this form:\n{open}\n\
         {{\"name\": NAME, \"arguments\": {{...}}}}\n{close}\nIts result will follow in <tool_response> tags."
    );
    wrap(&mut messages[0], "", &lesson);
}

fn wrap(message: &mut Map<String, Value>, before: &str, after: &str) {
    match &mut message["content"] {
        Value::Array(parts) => {
            parts.splice(..0, (!before.is_empty()).then(|| json!({"type": "text", "text": before})));
            parts.push(json!({"type": "text", "text": after}));
        }
        content => *content = format!("{before}{}{after}", content.as_str().unwrap_or_default()).into(),
    }
}
