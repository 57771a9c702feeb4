//! Tools that the client runs but does not describe, because the API's own models were trained on them.

use serde_json::{Value, json};

use super::Form;

/// The item in which the Responses API carries a call of a built-in tool.
#[derive(Debug, PartialEq)]
pub(crate) struct CallItem {
    pub(crate) kind: &'static str,
    /// The member that holds the arguments, as an object.
    pub(crate) member: &'static str,
    /// Whether it must say that the client is to run it.
    pub(crate) names_runner: bool,
}

const SHELL: CallItem = CallItem { kind: "shell_call", member: "action", names_runner: false };
const LOCAL_SHELL: CallItem = CallItem { kind: "local_shell_call", ..SHELL };
const APPLY_PATCH: CallItem = CallItem { kind: "apply_patch_call", member: "operation", names_runner: false };
const TOOL_SEARCH: CallItem = CallItem { kind: "tool_search_call", member: "arguments", names_runner: true };

pub(super) struct Builtin {
    pub(super) form: Form,
    pub(super) description: &'static str,
    pub(super) parameters: Value,
}

impl Builtin {
    /// `kind` is a tool's `type`, which Anthropic ends with a date.
    pub(super) fn of(kind: &str) -> Option<Builtin> {
        let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
        let (texts, range) = (json!({"type": "array", "items": text}), json!({"type": "array", "items": number}));
        let one_of = |words: &[&str]| json!({"type": "string", "enum": words});
        let (form, description, properties, required): (_, _, _, &[&str]) = match kind
            .trim_end_matches(|letter: char| letter.is_ascii_digit())
        {
            "shell" => (
                Form::Item(&SHELL),
                "Runs shell commands, one after another.",
                json!({"commands": texts, "timeout_ms": number}),
                &["commands"],
            ),
            "local_shell" => (
                Form::Item(&LOCAL_SHELL),
                "Runs a program. `command` is its name and then its arguments.",
                json!({"type": one_of(&["exec"]), "command": texts, "env": {"type": "object"}}),
                &["type", "command", "env"],
            ),
            "apply_patch" => (
                Form::Item(&APPLY_PATCH),
                "Creates, changes or deletes one file. In `diff`, `@@` starts a change to an existing file, and each \
                     line starts with `+` to add it, `-` to remove it, or a space to keep it.",
                json!({"type": one_of(&["create_file", "update_file", "delete_file"]), "path": text, "diff": text}),
                &["type", "path"],
            ),
            "tool_search" => (Form::Item(&TOOL_SEARCH), "Finds further tools.", json!({"query": text}), &["query"]),
            "bash_" => (
                Form::Function,
                "Runs `command` in a bash session that lasts between calls, or restarts the session.",
                json!({"command": text, "restart": {"type": "boolean"}}),
                &[],
            ),
            "text_editor_" => (
                Form::Function,
                "Views a file or folder, creates a file from `file_text`, replaces the one `old_str` in a file with \
                     `new_str`, or inserts `insert_text` after the line `insert_line`.",
                json!({
                    "command": one_of(&["view", "create", "str_replace", "insert"]), "path": text,
                    "view_range": range, "file_text": text, "old_str": text, "new_str": text,
                    "insert_line": number, "insert_text": text,
                }),
                &["command", "path"],
            ),
            "memory_" => (
                Form::Function,
                "Keeps notes between conversations, as files under /memories. `rename` takes `old_path` and \
                     `new_path`, and every other command takes `path`.",
                json!({
                    "command": one_of(&["view", "create", "str_replace", "insert", "delete", "rename"]),
                    "path": text, "view_range": range, "file_text": text, "old_str": text, "new_str": text,
                    "insert_line": number, "insert_text": text, "old_path": text, "new_path": text,
                }),
                &["command"],
            ),
            _ => return None,
        };
        let parameters = json!({"type": "object", "properties": properties, "required": required});
        Some(Builtin { form, description, parameters })
    }
}
