//! The markers that models put around their reasoning.

pub(super) struct Thinking {
    /// A chat template that holds this text uses these markers.
    sign: &'static str,
    pub(super) open: &'static str,
    pub(super) close: &'static str,
    /// Closes reasoning that a prompt has opened, as the template closes it when it is empty.
    pub(super) skip: &'static str,
    /// Markers around the answer that follows reasoning.
    pub(super) around_answer: &'static [&'static str],
}

const THINK: Thinking =
    Thinking { sign: "</think>", open: "<think>", close: "</think>", skip: "\n</think>\n\n", around_answer: &[] };

/// The first that fits a template is its own.
static ALL: [Thinking; 5] = [
    // Granite 3.3.
    Thinking { sign: "<response></response>", around_answer: &["<response>", "</response>"], ..THINK },
    THINK,
    // Gemma 4.
    Thinking { sign: "<channel|>", open: "<|channel>thought", close: "<channel|>", skip: "<channel|>", ..THINK },
    // Ministral 3.
    Thinking { sign: "[/THINK]", open: "[THINK]", close: "[/THINK]", skip: "[/THINK]", ..THINK },
    // Granite 3.2.
    Thinking {
        sign: "Here is my thought process:",
        open: "Here is my thought process:",
        close: "Here is my response:",
        skip: "\nHere is my response:",
        ..THINK
    },
];

impl Thinking {
    pub(super) fn of(template: &str) -> Option<&'static Thinking> {
        ALL.iter().find(|thinking| template.contains(thinking.sign))
    }
}

/// Whether a reply has reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// The reply starts in its answer.
    Never,
    Perhaps,
    /// The prompt has opened it.
    Begun,
}
