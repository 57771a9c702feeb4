//! How each family of models writes a tool call.
//!
//! A [`Dialect`] is a row of [`dialects`]: the markers around calls, and the [`Notation`] of one call between them. From
//! that row come the three things that must agree: reading calls, writing them, and the grammar that forces them.

mod cursor;
pub(crate) mod dialects;
mod gemma;
mod json;
mod literal;
mod python;
mod rules;
mod schema;
mod xml;

use kvloom_api::{Function, Grammar, ToolCall, Tools};
use serde_json::Value;

pub(crate) use self::cursor::{Cursor, Stop};
use self::rules::Rules;
use crate::{PromptError, Tokenizer};

pub(crate) struct Dialect {
    /// A chat template that holds any of these texts is of this dialect.
    signs: &'static [&'static str],
    /// The markers before and after. Either may be empty.
    open: &'static str,
    pub(crate) close: &'static str,
    /// Another marker that some of the family's models write for `open`. It may be empty.
    other_open: &'static str,
    /// What stands just inside each marker.
    padding: &'static str,
    grouping: Grouping,
    notation: &'static dyn Notation,
    /// Whether a reply that is nothing but calls may leave out `open`.
    pub(crate) may_be_bare: bool,
    /// Whether `open` also ends reasoning that the model has not closed.
    pub(crate) ends_reasoning: bool,
    /// Tokens that end a reply, whether or not the model's files list them.
    pub(crate) end_tokens: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    /// A reply makes one call.
    One,
    /// Each call has its own markers, with this text between two.
    Each(&'static str),
    /// One pair of markers holds a list in square brackets.
    List,
}

/// How a function's name and arguments are written.
trait Notation: Sync {
    /// Reads one call into `call`, whose arguments it only ever appends to.
    fn read(&self, text: &mut Cursor, tools: &Tools, call: &mut PartialCall) -> Result<(), Stop>;
    fn write(&self, name: &str, arguments: &Value) -> String;
    /// A Lark expression for the calls of `function` whose arguments fit its schema.
    fn rule(&self, rules: &mut Rules, function: &Function) -> String;
    /// Its own markers, which may be special tokens.
    fn markers(&self) -> &'static str {
        ""
    }
}

/// As much of a call as has been read. Whatever the notation, the arguments are the start of a JSON object.
#[derive(Default)]
struct PartialCall {
    name: String,
    arguments: String,
}

impl PartialCall {
    /// Takes `name`, if it is that of an offered function.
    fn name<'t>(&mut self, name: &str, tools: &'t Tools) -> Result<&'t Function, Stop> {
        self.name = name.into();
        tools.functions.iter().find(|function| function.name == name).ok_or(Stop::Invalid)
    }

    fn finish(self) -> Result<ToolCall, Stop> {
        let arguments = match serde_json::from_str(&self.arguments) {
            Ok(Value::String(text)) => serde_json::from_str(&text),
            Ok(Value::Null) => Ok(Default::default()),
            arguments => arguments.and_then(serde_json::from_value),
        };
        Ok(ToolCall { name: self.name, arguments: arguments.map_err(|_| Stop::Invalid)? })
    }
}

impl Dialect {
    pub(crate) fn markers(&self) -> [&'static str; 4] {
        [self.open, self.close, self.notation.markers(), self.other_open]
    }

    /// The markers that may start a call.
    pub(crate) fn openings(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.open.trim_start(), self.other_open].into_iter().filter(|open| !open.is_empty())
    }

    /// Reads the calls between one pair of markers. The end of a reply does as well as the closing marker.
    pub(crate) fn read(&self, text: &mut Cursor, tools: &Tools) -> Result<Vec<ToolCall>, Stop> {
        for open in self.openings() {
            if text.take(open)? {
                break;
            }
        }
        let (is_list, mut calls) = (text.take("[")?, Vec::new());
        loop {
            let mut call = PartialCall::default();
            self.notation.read(text, tools, &mut call)?;
            calls.push(call.finish()?);
            if !is_list || text.ends_list("]")? {
                break;
            }
        }
        text.take(self.close)?;
        Ok(calls)
    }

    /// `calls` have a name and arguments each.
    pub(crate) fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let Self { open, close, padding, .. } = self;
        let calls = calls.map(|(name, arguments)| self.notation.write(name, arguments));
        let framed = |inside: String| format!("{open}{padding}{inside}{padding}{close}");
        match self.grouping {
            Grouping::One => calls.map(framed).collect(),
            Grouping::Each(between) => calls.map(framed).collect::<Vec<_>>().join(between),
            Grouping::List => framed(format!("[{}]", calls.collect::<Vec<_>>().join(", "))),
        }
    }

    /// Replies that are nothing but calls whose arguments fit their schemas.
    pub(crate) fn calls_only(&self, tools: &Tools, tokenizer: &Tokenizer) -> Result<Grammar, PromptError> {
        let mut rules = Rules::new(tokenizer);
        let mut calls = Vec::new();
        for function in &tools.functions {
            crate::grammar::check_properties(&function.parameters).map_err(PromptError::Grammar)?;
            calls.push(self.notation.rule(&mut rules, function));
        }
        let call = rules.define(&calls.join("\n  | "));
        let open = rules.markup(&[self.open, self.padding].concat());
        let close = rules.markup(&[self.padding, self.close].concat());
        let start = match self.grouping {
            Grouping::List if tools.parallel => format!(r#"{open} "[" {call} (", " {call})* "]" {close}"#),
            Grouping::List => format!(r#"{open} "[" {call} "]" {close}"#),
            Grouping::Each(between) if tools.parallel => {
                format!("{open} {call} {close} ({} {open} {call} {close})*", rules.markup(between))
            }
            Grouping::One | Grouping::Each(_) => format!("{open} {call} {close}"),
        };
        rules.finish(&start)
    }
}
