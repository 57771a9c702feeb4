//! One message, with its content parts joined into one text.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::request::content::{Kind, Part};
use crate::without_billing_line;

pub(crate) struct Message {
    /// What a template sees: `role` and `content` at least.
    pub(crate) fields: Map<String, Value>,
    /// Both are ranges of the content's bytes.
    pub(crate) spans: Vec<Range<usize>>,
    pub(crate) documents: Vec<Range<usize>>,
    /// The byte of the content that each stands before, and its URL.
    pub(crate) images: Vec<(usize, String)>,
}

impl Message {
    /// A newline goes between parts, as in vLLM, but nothing between a span or an image and its neighbours.
    pub(crate) fn new(role: &str, parts: Vec<Part>) -> Message {
        let (mut content, mut spans, mut documents, mut images) = (String::new(), Vec::new(), Vec::new(), Vec::new());
        let (abuts, mut previous) = (|kind| matches!(kind, Kind::Span | Kind::Image), Kind::Span);
        for Part { text, kind } in parts {
            if !abuts(std::mem::replace(&mut previous, kind)) && !abuts(kind) {
                content.push('\n');
            }
            let bytes = content.len()..content.len() + text.len();
            match kind {
                Kind::Text => {}
                Kind::Span => spans.push(bytes),
                Kind::Document => documents.push(bytes),
                Kind::Image => {
                    images.push((content.len(), text));
                    continue;
                }
            }
            content += &text;
        }
        let fields = Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
        Message { fields, spans, documents, images }
    }

    /// As [`Self::new`], but a system's or a developer's texts lose their billing lines. `None` if it had nothing else.
    pub(crate) fn unbilled(role: &str, mut parts: Vec<Part>) -> Option<Message> {
        let count = parts.len();
        if matches!(role, "system" | "developer") {
            parts.retain_mut(|Part { text, .. }| {
                let line = text.len() - without_billing_line(text).len();
                text.drain(..line);
                line == 0 || !text.is_empty()
            });
        }
        (count == 0 || !parts.is_empty()).then(|| Message::new(role, parts))
    }

    /// What a tool gave for the call of that id.
    pub(crate) fn tool_result(call_id: String, parts: Vec<Part>) -> Message {
        let mut message = Message::new("tool", parts);
        message.fields.insert("tool_call_id".into(), call_id.into());
        message
    }

    /// Templates test for these keys, not for their length.
    pub(crate) fn with(mut self, reasoning: Option<String>, calls: Vec<Value>) -> Message {
        if let Some(reasoning) = reasoning {
            self.fields.extend(["reasoning", "reasoning_content"].map(|name| (name.into(), reasoning.clone().into())));
        }
        self.fields.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
        self
    }
}
