//! Sorting a reply's text, as it comes, into reasoning, text and tool calls. Nothing but markers and the white space
//! beside them is lost: what looks like a call and is none stays text.

use std::mem::take;

use kvloom_api::{Output, ToolCall, Tools};
use serde_json::Value;

use crate::dialect::{CALL_TAGS, Dialect};

pub(crate) const THINK_TAGS: [&str; 2] = ["<think>", "</think>"];

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Reasoning may yet begin.
    Start,
    Reasoning,
    /// A reply that is all calls may yet begin.
    Answer,
    Text,
    /// `held` starts with what opened the call.
    Call,
}

#[derive(Clone)]
pub struct Sorter {
    dialect: Dialect,
    /// The functions that may be called.
    names: Vec<String>,
    most_calls: usize,
    state: State,
    /// Text whose place is not yet known.
    held: String,
    /// Whether a marker was the last thing seen.
    after_marker: bool,
    calls: Vec<ToolCall>,
}

/// Whether a reply has reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    Never,
    Perhaps,
    /// The prompt has opened it.
    Begun,
}

impl Sorter {
    pub(crate) fn new(dialect: Dialect, tools: Option<&Tools>, reasoning: Reasoning) -> Sorter {
        Sorter {
            dialect,
            names: tools.iter().flat_map(|tools| &tools.functions).map(|function| function.name.clone()).collect(),
            most_calls: if tools.is_some_and(|tools| tools.parallel) { usize::MAX } else { 1 },
            state: match reasoning {
                Reasoning::Never => State::Answer,
                Reasoning::Perhaps => State::Start,
                Reasoning::Begun => State::Reasoning,
            },
            held: String::new(),
            after_marker: reasoning == Reasoning::Begun,
            calls: Vec::new(),
        }
    }

    /// Adds to `output` whatever `piece` settles. The last piece settles everything, and brings the calls.
    pub fn push(&mut self, piece: &str, last: bool, output: &mut Output) {
        self.held += piece;
        while self.advance(last, output) {}
        if last {
            self.calls.truncate(self.most_calls);
            output.calls = take(&mut self.calls);
        }
    }

    /// Returns whether the state has changed.
    fn advance(&mut self, last: bool, output: &mut Output) -> bool {
        if self.after_marker {
            self.held = self.held.trim_start().to_owned();
            self.after_marker = self.held.is_empty();
        }
        let (start, calls, tagged) = (self.held.trim_start(), !self.names.is_empty(), self.dialect == Dialect::Tagged);
        let (state, indent) = (self.state, self.held.len() - start.len());
        self.state = match state {
            State::Start if start.starts_with(THINK_TAGS[0]) => {
                self.drop_marker(indent + THINK_TAGS[0].len());
                State::Reasoning
            }
            State::Start if THINK_TAGS[0].starts_with(start) && !last => return false,
            State::Start => State::Answer,
            State::Answer if calls && !tagged && start.starts_with(['{', '[']) => State::Call,
            State::Answer if calls && start.is_empty() && !last => return false,
            State::Answer => State::Text,
            State::Reasoning if self.release_up_to(THINK_TAGS[1], last, &mut output.reasoning) => {
                self.drop_marker(self.held.len() - self.held.trim_start().len() + THINK_TAGS[1].len());
                State::Answer
            }
            State::Text if !(calls && tagged) => {
                output.text += &take(&mut self.held);
                return false;
            }
            State::Text if self.release_up_to(CALL_TAGS[0], last, &mut output.text) => State::Call,
            State::Call if self.settle_call(last, &mut output.text) => State::Text,
            State::Reasoning | State::Text | State::Call => return false,
        };
        true
    }

    fn drop_marker(&mut self, end: usize) {
        self.held.drain(..end);
        self.after_marker = true;
    }

    /// Moves out all that cannot be `marker` or the white space before it. Returns whether `marker` is then next.
    fn release_up_to(&mut self, marker: &str, last: bool, into: &mut String) -> bool {
        let found = self.held.find(marker);
        let begun = || (1..marker.len()).rev().find(|&length| self.held.ends_with(&marker[..length])).unwrap_or(0);
        let end = match found {
            None if last => self.held.len(),
            _ => self.held[..found.unwrap_or_else(|| self.held.len() - begun())].trim_end().len(),
        };
        into.extend(self.held.drain(..end));
        found.is_some()
    }

    /// Takes the call at the start of `held` as calls or as text. False if it is not yet whole.
    fn settle_call(&mut self, last: bool, text: &mut String) -> bool {
        let tagged = self.dialect == Dialect::Tagged;
        if !(last || tagged && self.held.contains(CALL_TAGS[1])) {
            return false;
        }
        let body = self.held.trim_start();
        let body = body.strip_prefix(CALL_TAGS[0]).unwrap_or(body);
        let mut values = serde_json::Deserializer::from_str(body).into_iter::<Value>();
        let (calls, rest) = match values.next() {
            // The closing tag was inside a string.
            Some(Err(error)) if error.is_eof() && !last => return false,
            Some(Ok(value)) => (self.read_calls(value), body[values.byte_offset()..].trim_start()),
            _ => (None, body),
        };
        match calls {
            Some(_) if CALL_TAGS[1].starts_with(rest) && rest != CALL_TAGS[1] && !last => return false,
            Some(calls) => {
                self.calls.extend(calls);
                self.drop_marker(self.held.len() - rest.strip_prefix(CALL_TAGS[1]).unwrap_or(rest).len());
            }
            None => text.extend(self.held.drain(..self.held.len() - body.len())),
        }
        true
    }

    fn read_calls(&self, value: Value) -> Option<Vec<ToolCall>> {
        let read = |mut call: Value| {
            let name = call["name"].as_str().filter(|name| self.names.iter().any(|known| known == name))?.to_owned();
            let key = if call.get("arguments").is_some() { "arguments" } else { "parameters" };
            let arguments = match call[key].take() {
                Value::String(text) => serde_json::from_str(&text).ok()?,
                Value::Null => Default::default(),
                arguments => serde_json::from_value(arguments).ok()?,
            };
            Some(ToolCall { name, arguments })
        };
        let calls = if let Value::Array(calls) = value { calls } else { vec![value] };
        calls.into_iter().map(read).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
    }
}
