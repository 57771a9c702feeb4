//! Replies that may start with reasoning between markers, and have calls between markers in their text.

use std::sync::Arc;

use kvloom_api::{Output, ToolCall, Tools};

use super::{Held, Reasoning, Thinking};
use crate::calls::{Cursor, Dialect, Stop};

/// The start of a call is read again at each piece, so that text which only looked like one flows on. A longer call is
/// read when its closing marker comes, or the reply ends.
const EAGER_BYTES: usize = 256;

#[derive(Clone, Copy)]
enum State {
    /// Reasoning may yet begin.
    Start(&'static Thinking),
    Reasoning(&'static Thinking),
    /// Calls without a marker may yet begin.
    Answer,
    Text,
    /// The held text starts with what may be a call.
    Call,
}

#[derive(Clone)]
pub(super) struct Tagged {
    dialect: &'static Dialect,
    tools: Option<Arc<Tools>>,
    state: State,
    /// Markers that are dropped from the text.
    around_answer: &'static [&'static str],
}

impl Tagged {
    pub(super) fn new(
        dialect: &'static Dialect,
        tools: Option<Arc<Tools>>,
        thinking: Option<&'static Thinking>,
        reasoning: Reasoning,
    ) -> Tagged {
        let state = thinking.map(if reasoning == Reasoning::Begun { State::Reasoning } else { State::Start });
        Tagged { dialect, tools, state: state.unwrap_or(State::Answer), around_answer: &[] }
    }

    /// Returns whether it may advance again without more text.
    pub(super) fn advance(&mut self, held: &mut Held, output: &mut Output, calls: &mut Vec<ToolCall>) -> bool {
        let start = held.text().trim_start();
        let openings = self.dialect.openings().filter(|_| self.tools.is_some());
        let may_be_bare = self.tools.is_some() && self.dialect.may_be_bare;
        self.state = match self.state {
            State::Start(thinking) if start.starts_with(thinking.open) => {
                held.drop_marker(thinking.open);
                State::Reasoning(thinking)
            }
            State::Start(thinking) if thinking.open.starts_with(start) && !held.is_whole => return false,
            State::Start(_) => State::Answer,
            State::Reasoning(thinking) => {
                let markers = Vec::from_iter(openings.filter(|_| self.dialect.ends_reasoning).chain([thinking.close]));
                let Some(marker) = held.release_up_to(&markers, &mut output.reasoning) else { return false };
                held.drop_marker(if marker == thinking.close { marker } else { "" });
                self.around_answer = thinking.around_answer;
                State::Answer
            }
            State::Answer if may_be_bare && start.starts_with(['{', '[']) => State::Call,
            State::Answer if may_be_bare && start.is_empty() && !held.is_whole => return false,
            State::Answer => State::Text,
            State::Text => {
                let markers = Vec::from_iter(openings.chain(self.around_answer.iter().copied()));
                match held.release_up_to(&markers, &mut output.text) {
                    None => return false,
                    Some(marker) if !self.around_answer.contains(&marker) => State::Call,
                    Some(marker) => {
                        held.drop_marker(marker);
                        State::Text
                    }
                }
            }
            State::Call if self.settle_call(held, &mut output.text, calls) => State::Text,
            State::Call => return false,
        };
        true
    }

    /// Takes what the held text starts with as calls or as text. False if it is too early to tell.
    fn settle_call(&self, held: &mut Held, text: &mut String, calls: &mut Vec<ToolCall>) -> bool {
        let (close, start) = (self.dialect.close, held.text().trim_start());
        let is_due = held.is_whole || start.len() <= EAGER_BYTES || !close.is_empty() && start.contains(close);
        let Some(tools) = self.tools.as_ref().filter(|_| is_due) else { return false };
        let mut cursor = Cursor::new(start, held.is_whole);
        match self.dialect.read(&mut cursor, tools) {
            Ok(read) => {
                calls.extend(read);
                held.drop_all_but(cursor.rest.len());
            }
            // One character is enough to keep the marker from being found again.
            Err(Stop::Invalid) => held.release(held.text().len() - start.len() + 1, text),
            Err(Stop::Incomplete) => return false,
        }
        true
    }
}
