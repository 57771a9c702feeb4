//! gpt-oss's replies, in the Harmony format: messages, each with a header that names its channel and its recipient.
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
//! ```

use kvloom_api::Output;

use super::Held;
use super::calls::{Calls, Verdict};
use crate::calls::dialects::HARMONY;

/// How a prompt ends, and how each later message begins.
pub(super) const START: &str = "<|start|>assistant";
pub(super) const ANSWER_HEADER: &str = "<|channel|>final<|message|>";
pub(super) const REASONING_HEADER: &str = "<|channel|>analysis<|message|>";
pub(super) const END: &str = "<|end|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
/// The last two also end the reply, unless the request ignores end tokens.
const ENDS: [&str; 3] = [END, "<|call|>", "<|return|>"];
pub(super) const MARKERS: [&str; 7] = [START, CHANNEL, "<|constrain|>", MESSAGE, ENDS[0], ENDS[1], ENDS[2]];

#[derive(Clone)]
enum State {
    Header,
    Reasoning,
    Text,
    /// With the call so far, in the dialect's own order, and the place in that at which the message's body starts.
    Call(String, usize),
    /// The rest of a message whose call has ended.
    Called,
}

#[derive(Clone)]
pub(super) struct Harmony {
    calls: Option<Calls>,
    state: State,
    has_reasoned: bool,
    has_text: bool,
}

impl Harmony {
    pub(super) fn new(calls: Option<Calls>) -> Harmony {
        Harmony { calls, state: State::Header, has_reasoned: false, has_text: false }
    }

    /// Returns whether it may advance again without more text.
    pub(super) fn advance(&mut self, held: &mut Held, output: &mut Output) -> bool {
        let end = match &mut self.state {
            State::Header => return self.read_header(held, output),
            State::Reasoning => held.release_up_to(&ENDS, &mut output.reasoning),
            State::Text => held.release_up_to(&ENDS, &mut output.text),
            State::Call(call, _) => held.release_up_to(&ENDS, call),
            State::Called => held.release_up_to(&ENDS, &mut String::new()),
        };
        let has_ended = end.is_some() || held.is_whole;
        if let State::Call(call, body) = &self.state {
            match self.calls.as_mut().map_or(Verdict::Text, |calls| calls.read(call, has_ended, &mut output.calls)) {
                Verdict::Pending => {}
                Verdict::Ended(_) => self.state = State::Called,
                Verdict::Text => {
                    let body = call[*body..].to_owned();
                    self.state = self.begin_text(output);
                    output.text += &body;
                }
            }
        }
        if has_ended {
            held.drop_marker(end.unwrap_or_default());
            self.state = State::Header;
        }
        has_ended
    }

    fn read_header(&mut self, held: &mut Held, output: &mut Output) -> bool {
        let start = held.text().trim_start();
        let Some((header, body)) = start.split_once(MESSAGE) else {
            let may_be_header =
                [START, CHANNEL, "to="].iter().any(|head| start.starts_with(head) || head.starts_with(start));
            if !may_be_header {
                self.state = self.begin_text(output);
            }
            return !may_be_header;
        };
        let after = |label| header.split_once(label).and_then(|(_, rest)| rest.split([' ', '<']).next());
        let (recipient, is_analysis) = (after("to=").map(str::to_owned), after(CHANNEL) == Some("analysis"));
        held.drop_all_but(body.len());
        self.state = match recipient {
            Some(recipient) => {
                let head = [recipient.strip_prefix("functions.").unwrap_or(&recipient), HARMONY.markers()[2]].concat();
                let body = head.len();
                State::Call(head, body)
            }
            // The APIs stream all reasoning before any text.
            None if is_analysis && !self.has_text => {
                output.reasoning += if std::mem::replace(&mut self.has_reasoned, true) { "\n" } else { "" };
                State::Reasoning
            }
            None => self.begin_text(output),
        };
        true
    }

    fn begin_text(&mut self, output: &mut Output) -> State {
        output.text += if std::mem::replace(&mut self.has_text, true) { "\n" } else { "" };
        State::Text
    }
}
