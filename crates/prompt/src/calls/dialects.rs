//! The table of dialects.

use super::gemma::Gemma;
use super::json::{NameThenJson, Object};
use super::python::Python;
use super::xml::Xml;
use super::{Dialect, Grouping};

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

/// The first that fits a template is its dialect.
static DIALECTS: [Dialect; 11] = [
    HARMONY,
    // Qwen3.5 and Qwen3-Coder.
    Dialect { signs: &["<parameter="], notation: &Xml, ends_reasoning: true, ..HERMES },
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
    // LFM2. Some of its templates list the tools and never name the markers.
    Dialect {
        signs: &["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["],
        open: "<|tool_call_start|>",
        close: "<|tool_call_end|>",
        notation: &Python,
        ..LIST
    },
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
    Dialect { signs: &["[TOOL_CALLS]"], open: "[TOOL_CALLS]", ..LIST },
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
    pub(crate) fn of(template: &str) -> &'static Dialect {
        DIALECTS.iter().find(|dialect| dialect.signs.iter().any(|sign| template.contains(sign))).unwrap_or(&HERMES)
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.signs == HARMONY.signs
    }
}
