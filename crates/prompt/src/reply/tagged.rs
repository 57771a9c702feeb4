//! Replies that may start with reasoning between markers, and have calls between markers in their text.

use kvloom_api::Output;

use super::calls::{Calls, Verdict};
use super::{Held, Reasoning, Thinking};
use crate::calls::Dialect;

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
    calls: Option<Calls>,
    state: State,
    /// Markers that are dropped from the text.
    around_answer: &'static [&'static str],
}

impl Tagged {
    pub(super) fn new(
        dialect: &'static Dialect,
        calls: Option<Calls>,
        thinking: Option<&'static Thinking>,
        reasoning: Reasoning,
    ) -> Tagged {
        let state = thinking.map(if reasoning == Reasoning::Begun { State::Reasoning } else { State::Start });
        Tagged { dialect, calls, state: state.unwrap_or(State::Answer), around_answer: &[] }
    }

    /// Returns whether it may advance again without more text.
    pub(super) fn advance(&mut self, held: &mut Held, output: &mut Output) -> bool {
        let (start, has_tools) = (held.text().trim_start(), self.calls.is_some());
        let openings = self.dialect.openings().filter(|_| has_tools);
        let may_be_bare = has_tools && self.dialect.may_be_bare;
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
                self.drop_cut_marker(held);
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
            State::Call => {
                let Some(calls) = &mut self.calls else { return false };
                match calls.read(start, held.is_whole, &mut output.calls) {
                    Verdict::Pending => return false,
                    // One character is enough to keep the marker from being found again.
                    Verdict::Text => held.release(held.text().len() - start.len() + 1, &mut output.text),
                    Verdict::Ended(rest) => held.drop_all_but(rest),
                }
                self.state = State::Text;
                // In one output text stands before calls, so what follows these waits for the next.
                return output.calls.is_empty() || held.is_whole;
            }
        };
        true
    }

    /// The reply may have been cut off inside a marker of several tokens. Unless a call is likely there, a lone `<` or
    /// the start of a word is text.
    fn drop_cut_marker(&self, held: &mut Held) {
        let Some(calls) = self.calls.as_ref().filter(|_| held.is_whole) else { return };
        for open in self.dialect.openings() {
            if calls.are_likely() || !open.starts_with(char::is_alphabetic) {
                held.drop_cut_marker(open, if calls.are_likely() { 1 } else { 2 });
            }
        }
    }
}
