//! A response's output items, and the events that open, fill and close each.

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use crate::reply::joined;
use crate::reply::logprobs::{ChatLogprobs, TokenStyle};
use crate::request::tools::{CustomInput, Form, Spelling};
use crate::{Header, Scored};

/// An event's name and fields, without its number.
pub(super) type Event = (&'static str, Value);

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Message,
    /// With its `call_id`.
    Call(Spelling, String),
}

pub(super) struct Item {
    pub(super) kind: Kind,
    id: String,
    index: usize,
    status: &'static str,
    /// All that the model has written of it. For a call, that is JSON.
    written: String,
    custom: CustomInput,
    /// Present if the client asked for them.
    logprobs: Option<Vec<Value>>,
}

impl Item {
    /// `index` is its place in the output.
    pub(super) fn new(header: &Header, index: usize, kind: Kind, with_logprobs: bool) -> Item {
        let prefix = match &kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call(spelling, _) if spelling.form == Form::Custom => "ctc_",
            Kind::Call(..) => "fc_",
        };
        let (id, logprobs) = (format!("{}_{index}", header.id(prefix)), with_logprobs.then(Vec::new));
        Item {
            kind,
            id,
            index,
            status: "in_progress",
            written: String::new(),
            custom: CustomInput::default(),
            logprobs,
        }
    }

    /// The request id of the response that an item of this id is from.
    pub(super) fn request_id(id: &str) -> Option<&str> {
        Some(id.split_once('_')?.1.rsplit_once('_')?.0)
    }

    pub(super) fn open(&self) -> Vec<Event> {
        let mut item = self.whole();
        let part = item.get_mut("content").map(|content| std::mem::replace(content, json!([]))[0].take());
        let unscored = if self.kind == Kind::Message { json!({"logprobs": []}) } else { json!({}) };
        let part = part.map(|part| joined(part, unscored));
        let part = part.map(|part| self.event("response.content_part.added", json!({"part": part})));
        [("response.output_item.added", json!({"output_index": self.index, "item": item}))]
            .into_iter()
            .chain(part)
            .collect()
    }

    /// `scores` are those of a message's tokens.
    pub(super) fn push(&mut self, text: &str, scores: &[Scored]) -> Option<Event> {
        self.written += text;
        let (name, text) = match &self.kind {
            Kind::Reasoning => ("response.reasoning_text.delta", text.to_owned()),
            Kind::Message => {
                let scores: Vec<_> =
                    ChatLogprobs::new(scores, TokenStyle::Text).content.iter().map(|score| json!(score)).collect();
                let event = self.event("response.output_text.delta", json!({"delta": text, "logprobs": scores}));
                let says_something = !(text.is_empty() && scores.is_empty());
                self.logprobs.iter_mut().for_each(|all| all.extend_from_slice(&scores));
                return says_something.then_some(event);
            }
            Kind::Call(spelling, _) => match spelling.form {
                Form::Function => ("response.function_call_arguments.delta", text.to_owned()),
                Form::Custom => ("response.custom_tool_call_input.delta", self.custom.push(text)),
                Form::Item(_) => return None,
            },
        };
        (!text.is_empty()).then(|| self.event(name, json!({"delta": text})))
    }

    /// `is_cut` is whether the reply was cut off in it. A call is complete if its arguments are.
    pub(super) fn close(&mut self, is_cut: bool) -> Vec<Event> {
        let is_call = matches!(self.kind, Kind::Call(..));
        let is_complete = if is_call { serde_json::from_str::<IgnoredAny>(&self.written).is_ok() } else { !is_cut };
        self.status = if is_complete { "completed" } else { "incomplete" };
        let (item, text) = (self.whole(), &self.written);
        let mut events = match &self.kind {
            Kind::Reasoning => vec![("response.reasoning_text.done", json!({"text": text}))],
            Kind::Message => {
                let logprobs = self.logprobs.as_deref().unwrap_or_default();
                vec![("response.output_text.done", json!({"text": text, "logprobs": logprobs}))]
            }
            Kind::Call(Spelling { form: Form::Function, name, .. }, _) => {
                vec![("response.function_call_arguments.done", json!({"name": name, "arguments": text}))]
            }
            Kind::Call(Spelling { form: Form::Custom, .. }, _) => {
                let rest = Some(self.custom.finish()).filter(|rest| !rest.is_empty());
                let rest = rest.map(|rest| ("response.custom_tool_call_input.delta", json!({"delta": rest})));
                rest.into_iter()
                    .chain([("response.custom_tool_call_input.done", json!({"input": item["input"]}))])
                    .collect()
            }
            Kind::Call(Spelling { form: Form::Item(_), .. }, _) => Vec::new(),
        };
        events.extend((!is_call).then(|| ("response.content_part.done", json!({"part": item["content"][0]}))));
        let done = ("response.output_item.done", json!({"output_index": self.index, "item": item}));
        events.into_iter().map(|(name, fields)| self.event(name, fields)).chain([done]).collect()
    }

    pub(super) fn whole(&self) -> Value {
        let text = &self.written;
        let fields = match &self.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]})
            }
            Kind::Message => {
                let part = json!({"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs});
                json!({"type": "message", "role": "assistant", "content": [part]})
            }
            Kind::Call(spelling, id) => call(spelling, id, text),
        };
        joined(json!({"id": self.id, "status": self.status}), fields)
    }

    fn event(&self, name: &'static str, fields: Value) -> Event {
        let mut place = json!({"item_id": self.id, "output_index": self.index});
        if !matches!(self.kind, Kind::Call(..)) {
            place["content_index"] = 0.into();
        }
        (name, joined(place, fields))
    }
}

fn call(Spelling { name, namespace, form }: &Spelling, id: &str, arguments: &str) -> Value {
    let mut call = match form {
        Form::Function => json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments}),
        Form::Custom => {
            json!({"type": "custom_tool_call", "call_id": id, "name": name, "input": CustomInput::of(arguments)})
        }
        Form::Item(item) => {
            let arguments: Map<_, _> = serde_json::from_str(arguments).unwrap_or_default();
            let call = json!({"type": item.kind, "call_id": id, item.member: arguments});
            if item.names_runner { joined(call, json!({"execution": "client"})) } else { call }
        }
    };
    if let Some(namespace) = namespace {
        call["namespace"] = namespace.as_str().into();
    }
    call
}
