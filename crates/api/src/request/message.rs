//! One message, with its content parts joined into one text.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::json::{Field, Object};
use crate::request::media::urls::image_url;
use crate::request::unsupported;
use crate::{ApiError, limits};

pub(crate) struct Message {
    /// What a template sees: `role` and `content` at least.
    pub(crate) fields: Map<String, Value>,
    /// Both are ranges of the content's bytes.
    pub(crate) spans: Vec<Range<usize>>,
    pub(crate) documents: Vec<Range<usize>>,
    /// The byte of the content that each stands before, and its URL.
    pub(crate) images: Vec<(usize, String)>,
}

pub(crate) struct Part {
    pub(crate) text: String,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Span,
    Document,
    /// The text is its URL.
    Image,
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

    pub(crate) fn plain(role: &str, text: String) -> Message {
        Message::new(role, vec![Part { text, kind: Kind::Text }])
    }
}

/// A message's content, which is a string or a list of parts.
pub(crate) fn parts(content: &Field) -> Result<Vec<Part>, ApiError> {
    if content.is_string() {
        return Ok(vec![part(content)?]);
    }
    if !content.text().starts_with('[') {
        return Err(content.wrong_type("a string or a list of parts"));
    }
    content.list(limits::MESSAGES)?.iter().map(part).collect()
}

/// As in vLLM, any API takes any spelling of a part.
pub(crate) fn part(field: &Field) -> Result<Part, ApiError> {
    if field.is_string() {
        return Ok(Part { text: field.string()?, kind: Kind::Text });
    }
    let part = field.object()?;
    if let Some(url) = image_url(&part)? {
        return Ok(Part { text: url, kind: Kind::Image });
    }
    let name = part.require("type")?;
    let (text, kind) = match name.string()?.as_str() {
        "text" | "input_text" | "output_text" => (part.require("text")?.string()?, Kind::Text),
        "refusal" => (part.require("refusal")?.string()?, Kind::Text),
        "document" => (document(&part)?, Kind::Document),
        _ => return Err(unsupported::kind(&name)),
    };
    Ok(Part { text, kind: if part.flag("span", false)? { Kind::Span } else { kind } })
}

/// Anthropic's `document` block: its title, its context and its text, each on a line.
fn document(block: &Object) -> Result<String, ApiError> {
    let source = block.require("source")?.object()?;
    let kind = source.require("type")?;
    let text = match kind.string()?.as_str() {
        "text" => vec![source.require("data")?.string()?],
        "content" => texts(&source.require("content")?)?,
        _ => return Err(unsupported::kind(&kind)),
    };
    let heading = [block.read("title", Field::string)?, block.read("context", Field::string)?];
    Ok(heading.into_iter().flatten().chain(text).collect::<Vec<_>>().join("\n"))
}

/// Content that can only be text: a string or text blocks, and no further documents.
pub(crate) fn texts(content: &Field) -> Result<Vec<String>, ApiError> {
    if content.is_string() {
        return Ok(vec![content.string()?]);
    }
    content.list(limits::MESSAGES)?.iter().map(|block| block.object()?.require("text")?.string()).collect()
}
