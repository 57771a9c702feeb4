//! gpt-oss's replies, in the Harmony format: messages, each with a header that names its channel and its recipient.
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
//! ```

use std::sync::Arc;

use kvloom_api::{Output, ToolCall, Tools};

use super::Held;
use crate::calls::Cursor;
use crate::calls::dialects::HARMONY;

/// How a prompt ends, and how each later message begins.
pub(super) const START: &str = "<|start|>assistant";
pub(super) const ANSWER_HEADER: &str = "<|channel|>final<|message|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
/// The last two also end the reply, unless the request ignores end tokens.
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
pub(super) const MARKERS: [&str; 7] = [START, CHANNEL, "<|constrain|>", MESSAGE, ENDS[0], ENDS[1], ENDS[2]];

#[derive(Clone)]
enum State {
    Header,
    Reasoning,
    Text,
    /// With the recipient, and the body so far.
    Call(String, String),
}

#[derive(Clone)]
pub(super) struct Harmony {
    tools: Option<Arc<Tools>>,
    state: State,
    has_reasoned: bool,
    has_text: bool,
}

impl Harmony {
    pub(super) fn new(tools: Option<Arc<Tools>>) -> Harmony {
        Harmony { tools, state: State::Header, has_reasoned: false, has_text: false }
    }

    /// Returns whether it may advance again without more text.
    pub(super) fn advance(&mut self, held: &mut Held, output: &mut Output, calls: &mut Vec<ToolCall>) -> bool {
        let end = match &mut self.state {
            State::Header => return self.read_header(held, output),
            State::Reasoning => held.release_up_to(&ENDS, &mut output.reasoning),
            State::Text => held.release_up_to(&ENDS, &mut output.text),
            State::Call(_, body) => held.release_up_to(&ENDS, body),
        };
        if end.is_none() && !held.is_whole {
            return false;
        }
        held.drop_marker(end.unwrap_or_default());
        if let State::Call(recipient, body) = std::mem::replace(&mut self.state, State::Header) {
            let name = recipient.strip_prefix("functions.").unwrap_or(&recipient);
            let call = [name, HARMONY.markers()[2], &body].concat();
            match self.tools.as_ref().and_then(|tools| HARMONY.read(&mut Cursor::new(&call, true), tools).ok()) {
                Some(read) => calls.extend(read),
                None => {
                    self.begin_text(output);
                    output.text += &body;
                }
            }
        }
        true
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
            Some(recipient) => State::Call(recipient, String::new()),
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
