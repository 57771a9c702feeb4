//! How each family of models writes a tool call.
//!
//! A [`Dialect`] is a row of [`dialects`]: the markers around calls, and the [`Notation`] of one call between them. From
//! that row come the three things that must agree: reading calls, writing them, and the grammar that forces them.

mod cursor;
pub(crate) mod dialects;
mod gemma;
mod json;
mod literal;
mod loosen;
mod python;
mod rules;
mod schema;
mod xml;

use kvloom_api::{Function, Grammar, Tools};
use serde_json::Value;

pub(crate) use self::cursor::{Cursor, Stop, begun};
pub(crate) use self::loosen::Looseness;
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
    /// A Lark expression for a call to one of `tools` with any arguments, if models are known to stray from this notation's spacing.
    fn any_call(&self, _rules: &mut Rules, _tools: &Tools) -> Option<String> {
        None
    }
    /// Its own markers, which may be special tokens.
    fn markers(&self) -> &'static str {
        ""
    }
}

/// As much of a call as has been read. Whatever the notation, the arguments are the start of a JSON object.
#[derive(Default)]
pub(crate) struct PartialCall {
    /// Empty until all of it has come.
    pub(crate) name: String,
    pub(crate) arguments: String,
    /// Whether all of the arguments have come.
    pub(crate) is_whole: bool,
    /// Whether it is plainly a call, even with no marker before it and no name yet.
    pub(crate) is_evident: bool,
}

impl PartialCall {
    /// Takes `name`, if it is that of an offered function. `outcome` is how reading it ended.
    fn name<'t>(&mut self, name: &str, outcome: Result<(), Stop>, tools: &'t Tools) -> Result<&'t Function, Stop> {
        let mut functions = tools.functions.iter();
        if let Err(stop) = outcome {
            return Err(if functions.any(|function| function.name.starts_with(name)) { stop } else { Stop::Invalid });
        }
        let function = functions.find(|function| function.name == name).ok_or(Stop::Invalid)?;
        self.name = name.into();
        Ok(function)
    }

    /// Reads a name and the `end` after it.
    fn name_before<'t>(&mut self, end: &str, text: &mut Cursor, tools: &'t Tools) -> Result<&'t Function, Stop> {
        self.name(text.before(end).trim(), text.until(end).map(drop), tools)
    }
}

impl Dialect {
    pub(crate) fn markers(&self) -> [&'static str; 4] {
        [self.open, self.close, self.notation.markers(), self.other_open]
    }

    /// The markers that may start a call.
    pub(crate) fn openings(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.open.trim(), self.other_open].into_iter().filter(|open| !open.is_empty())
    }

    /// Reads the calls between one pair of markers into `calls`, as far as `text` goes. A longer text gives the same
    /// calls, with more of their arguments.
    pub(crate) fn read(&self, text: &mut Cursor, tools: &Tools, calls: &mut Vec<PartialCall>) -> Result<(), Stop> {
        for open in self.openings() {
            if text.take(open)? {
                break;
            }
        }
        let is_list = text.take("[")?;
        loop {
            let mut call = PartialCall::default();
            let outcome = self.notation.read(text, tools, &mut call);
            call.is_whole |= outcome.is_ok();
            calls.push(call);
            outcome?;
            if !is_list || text.ends_list("]")? {
                return text.take(self.close).map(drop);
            }
        }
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
            let mut function = function.clone();
            crate::grammar::require_tags(&mut function.parameters);
            calls.push(self.notation.rule(&mut rules, &function));
        }
        let call = rules.define(&calls.join("\n  | "));
        let framed = self.framed(&rules, &call, tools.parallel);
        let start = match self.grouping {
            Grouping::Each(between) if tools.parallel => format!("{framed} ({} {framed})*", rules.markup(between)),
            _ => framed,
        };
        rules.finish(&start)
    }

    /// The marker with which the model starts a call of its own accord, and the grammar of all from there to the closing
    /// marker. It leaves the arguments free. `None` unless a marker that is no ordinary word shows where a call starts.
    pub(crate) fn any_call(&self, tools: &Tools, tokenizer: &Tokenizer) -> Option<(&'static str, Grammar)> {
        let open = Some(self.open.trim()).filter(|open| open.starts_with(['<', '[']))?;
        let mut rules = Rules::new(tokenizer);
        let call = self.notation.any_call(&mut rules, tools)?;
        let start = self.framed(&rules, &call, true);
        Some((open, rules.finish(&start).ok()?))
    }

    /// One pair of markers around `call`, or around a list of one or `several`.
    fn framed(&self, rules: &Rules, call: &str, several: bool) -> String {
        let open = rules.markup(&[self.open, self.padding].concat());
        let close = rules.markup(&[self.padding, self.close].concat());
        match self.grouping {
            Grouping::List if several => format!(r#"{open} "[" {call} (", " {call})* "]" {close}"#),
            Grouping::List => format!(r#"{open} "[" {call} "]" {close}"#),
            Grouping::One | Grouping::Each(_) => format!("{open} {call} {close}"),
        }
    }
}
