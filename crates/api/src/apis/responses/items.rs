//! A response's output items, and the events that open, fill and close each.

use serde_json::{Value, json};

use crate::reply::joined;
use crate::reply::logprobs::{ChatLogprobs, TokenStyle};
use crate::{Header, Output, Scored};

/// An event's name and fields, without its number.
pub(super) type Event = (&'static str, Value);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Message,
    /// With its place among the calls.
    Call(usize),
}

impl Kind {
    /// Those of a whole choice, in order.
    pub(super) fn all(output: &Output) -> impl Iterator<Item = Kind> {
        let reasoning = (!output.reasoning.is_empty()).then_some(Kind::Reasoning);
        let message = (output.has_message() && !output.was_declined()).then_some(Kind::Message);
        reasoning.into_iter().chain(message).chain((0..output.calls.len()).map(Kind::Call))
    }
}

/// One item of the output so far.
pub(super) struct Item<'a> {
    pub(super) kind: Kind,
    pub(super) index: usize,
    pub(super) header: &'a Header,
    pub(super) output: &'a Output,
    pub(super) with_logprobs: bool,
}

impl Item<'_> {
    pub(super) fn whole(&self, status: &str) -> Value {
        let content = match self.kind {
            Kind::Reasoning | Kind::Message => json!({"content": [self.whole_part()]}),
            Kind::Call(call) => json!({"arguments": self.output.calls[call].arguments_text()}),
        };
        joined(self.empty(status), content)
    }

    pub(super) fn open(&self) -> Vec<Event> {
        let added =
            ("response.output_item.added", json!({"output_index": self.index, "item": self.empty("in_progress")}));
        let part = match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": ""}),
            Kind::Message => text_part("", json!([])),
            Kind::Call(call) => {
                let delta = json!({"delta": self.output.calls[call].arguments_text()});
                return vec![added, self.event("response.function_call_arguments.delta", delta)];
            }
        };
        vec![added, self.event("response.content_part.added", json!({"part": part}))]
    }

    pub(super) fn delta(&self, text: &str, scores: &[Scored]) -> Event {
        match self.kind {
            Kind::Reasoning => self.event("response.reasoning_text.delta", json!({"delta": text})),
            _ => self.event("response.output_text.delta", json!({"delta": text, "logprobs": logprobs(scores)})),
        }
    }

    pub(super) fn close(&self, status: &str) -> Vec<Event> {
        let Output { reasoning, text, calls, logprobs: scores, .. } = self.output;
        let done = ("response.output_item.done", json!({"output_index": self.index, "item": self.whole(status)}));
        let text = match self.kind {
            Kind::Reasoning => self.event("response.reasoning_text.done", json!({"text": reasoning})),
            Kind::Message => {
                self.event("response.output_text.done", json!({"text": text, "logprobs": logprobs(scores)}))
            }
            Kind::Call(call) => {
                let fields = json!({"name": calls[call].name, "arguments": calls[call].arguments_text()});
                return vec![self.event("response.function_call_arguments.done", fields), done];
            }
        };
        vec![text, self.event("response.content_part.done", json!({"part": self.whole_part()})), done]
    }

    fn id(&self) -> String {
        match self.kind {
            Kind::Reasoning => self.header.id("rs_"),
            Kind::Message => self.header.id("msg_"),
            Kind::Call(call) => format!("fc_{}", self.header.call_id(0, call)),
        }
    }

    fn empty(&self, status: &str) -> Value {
        let fields = match self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": []}),
            Kind::Call(call) => {
                let (id, name) = (self.header.call_id(0, call), &self.output.calls[call].name);
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": ""})
            }
        };
        joined(json!({"id": self.id(), "status": status}), fields)
    }

    fn whole_part(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": self.output.reasoning}),
            _ if self.with_logprobs => text_part(&self.output.text, logprobs(&self.output.logprobs)),
            _ => text_part(&self.output.text, Value::Null),
        }
    }

    fn event(&self, name: &'static str, fields: Value) -> Event {
        let mut place = json!({"item_id": self.id(), "output_index": self.index});
        if !matches!(self.kind, Kind::Call(_)) {
            place["content_index"] = 0.into();
        }
        (name, joined(place, fields))
    }
}

fn text_part(text: &str, logprobs: Value) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs})
}

fn logprobs(positions: &[Scored]) -> Value {
    json!(ChatLogprobs::new(positions, TokenStyle::Text).content)
}
