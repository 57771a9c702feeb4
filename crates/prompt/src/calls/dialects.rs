//! The table of dialects.

use serde_json::{Value, json};

use super::gemma::Gemma;
use super::json::{NameThenJson, Object};
use super::python::{Python, with_python_constants};
use super::xml::Xml;
use super::{Dialect, Grouping};
use crate::template::to_json;

/// Hermes's, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 use. A model with no dialect of its own is taught it.
pub(crate) const HERMES: Dialect = Dialect {
    signs: &["<tool_call>"],
    open: "<tool_call>",
    close: "</tool_call>",
    other_open: "",
    padding: "\n",
    grouping: Grouping::Each("\n"),
    notation: &Object { arguments_key: "arguments" },
    may_be_bare: false,
    ends_reasoning: false,
    end_tokens: &[],
};

/// A JSON list of calls.
const LIST: Dialect = Dialect { close: "", padding: "", grouping: Grouping::List, may_be_bare: true, ..HERMES };

/// gpt-oss. The model may also put the recipient after the channel, which the reader of Harmony replies undoes.
pub(crate) const HARMONY: Dialect = Dialect {
    signs: &["<|channel|>"],
    open: " to=functions.",
    close: "",
    padding: "",
    grouping: Grouping::One,
    notation: &NameThenJson { separator: "<|channel|>commentary json<|message|>" },
    end_tokens: &["<|call|>", "<|return|>"],
    ..HERMES
};

const XML: Dialect =
    Dialect { signs: &["<parameter="], notation: &Xml { write_value: to_json }, ends_reasoning: true, ..HERMES };

/// Some of LFM2's templates list the tools and never name the markers.
const LFM: Dialect = Dialect {
    signs: &["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["],
    open: "<|tool_call_start|>",
    close: "<|tool_call_end|>",
    notation: &Python { single_quotes: false },
    ..LIST
};

const MISTRAL: Dialect = Dialect { signs: &["[TOOL_CALLS]"], open: "[TOOL_CALLS]", ..LIST };

/// The first that fits a template is its dialect. Rows with the same signs are spellings of one dialect.
static DIALECTS: [Dialect; 14] = [
    HARMONY,
    // Qwen3.5 and Qwen3-Coder.
    XML,
    Dialect { notation: &Xml { write_value: with_python_constants }, ..XML },
    HERMES,
    // Gemma 4.
    Dialect {
        signs: &["<|tool_call>"],
        open: "<|tool_call>",
        close: "<tool_call|>",
        padding: "",
        grouping: Grouping::Each(""),
        notation: &Gemma,
        ends_reasoning: true,
        end_tokens: &["<|tool_response>", "<turn|>"],
        ..HERMES
    },
    // LFM2, and LFM2.5.
    LFM,
    Dialect { notation: &Python { single_quotes: true }, ..LFM },
    // Phi-4-mini, with its own template and with vLLM's.
    Dialect { signs: &["<|/tool|>"], open: "<|tool_call|>", close: "<|/tool_call|>", ..LIST },
    Dialect { signs: &["functools["], open: "functools", ..LIST },
    // Granite 3. Version 3.1 writes `<tool_call>`, whatever its template asks for.
    Dialect { signs: &["<|tool_call|>"], open: "<|tool_call|>", other_open: "<tool_call>", ..LIST },
    // Ministral 3.
    Dialect {
        signs: &["[ARGS]"],
        open: "[TOOL_CALLS]",
        grouping: Grouping::Each(""),
        notation: &NameThenJson { separator: "[ARGS]" },
        may_be_bare: false,
        ..LIST
    },
    // Mistral 7B and Nemo.
    MISTRAL,
    Dialect { open: "[TOOL_CALLS] ", ..MISTRAL },
    // Llama 3.
    Dialect {
        signs: &["ipython"],
        open: "",
        grouping: Grouping::One,
        notation: &Object { arguments_key: "parameters" },
        ..LIST
    },
];

impl Dialect {
    /// `render` gives the template's own text for a call to `f` with some arguments. The spelling that agrees with that
    /// for longest is taken, so that a forced call is generated as it will come back.
    pub(crate) fn of(template: &str, render: impl FnOnce(&Value) -> String) -> &'static Dialect {
        let fits = |dialect: &&Dialect| dialect.signs.iter().any(|sign| template.contains(sign));
        let first = DIALECTS.iter().find(fits).unwrap_or(&HERMES);
        let arguments = json!({"x": "text", "y": true});
        let rendered = render(&arguments);
        let agreement = |dialect: &&Dialect| {
            let written = dialect.write([("f", &arguments)].into_iter());
            written.char_indices().take_while(|&(at, c)| rendered.contains(&written[..at + c.len_utf8()])).count()
        };
        DIALECTS.iter().rev().filter(|dialect| dialect.signs == first.signs).max_by_key(agreement).unwrap_or(first)
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.signs == HARMONY.signs
    }
}
