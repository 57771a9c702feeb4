//! The markers that models put around their reasoning.

pub(super) struct Thinking {
    /// A chat template that holds this text uses these markers.
    sign: &'static str,
    pub(super) open: &'static str,
    pub(super) close: &'static str,
    /// What stands before `close`.
    pub(super) padding: &'static str,
    /// The template's variable that turns reasoning on.
    pub(super) switch: &'static str,
    /// Markers around the answer that follows reasoning.
    pub(super) around_answer: &'static [&'static str],
}

const THINK: Thinking = Thinking {
    sign: "</think>",
    open: "<think>",
    close: "</think>",
    padding: "\n",
    switch: "enable_thinking",
    around_answer: &[],
};

/// The first that fits a template is its own.
static ALL: [Thinking; 5] = [
    // Granite 3.3.
    Thinking {
        sign: "<response></response>",
        around_answer: &["<response>", "</response>"],
        switch: "thinking",
        ..THINK
    },
    THINK,
    // Gemma 4.
    Thinking { sign: "<channel|>", open: "<|channel>thought", close: "<channel|>", padding: "", ..THINK },
    // Ministral 3.
    Thinking { sign: "[/THINK]", open: "[THINK]", close: "[/THINK]", padding: "", ..THINK },
    // Granite 3.2.
    Thinking {
        sign: "Here is my thought process:",
        open: "Here is my thought process:",
        close: "Here is my response:",
        switch: "thinking",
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
