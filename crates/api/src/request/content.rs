//! The parts of a message's content. As in vLLM, any API takes any spelling of a part.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::json::{Field, Object};
use crate::request::media::urls::image_url;
use crate::request::tools::Catalog;
use crate::request::unsupported;
use crate::{ApiError, limits};

/// A part with one of these members holds or points to a file.
const ATTACHMENT_MEMBERS: [&str; 6] = ["source", "data", "url", "file_id", "file_url", "file_data"];
/// So does one whose type has one of these words.
const ATTACHMENT_WORDS: [&str; 4] = ["audio", "video", "image", "file"];

pub(crate) struct Part {
    pub(super) text: String,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Span,
    Document,
    /// The text is its URL.
    Image,
}

impl Part {
    pub(crate) fn plain(text: String) -> Part {
        Part { text, kind: Kind::Text }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.text.is_empty()
    }
}

enum Reading<'a> {
    Part(Part),
    /// It says nothing that a model could use.
    Skipped,
    /// An attachment that no model here can read, with the field that says what it is.
    Unreadable(Field<'a>),
}

/// A message's content, which is a string or a list of parts.
pub(crate) fn parts(content: &Field) -> Result<Vec<Part>, ApiError> {
    each(content, part)
}

/// An unreadable attachment is refused: the question may well be about it.
pub(crate) fn part(field: &Field) -> Result<Option<Part>, ApiError> {
    match read(field)? {
        Reading::Part(part) => Ok(Some(part)),
        Reading::Skipped => Ok(None),
        Reading::Unreadable(kind) => Err(unsupported::kind(&kind)),
    }
}

/// The content of a tool's result. Parts of unknown kinds stay JSON. In place of an unreadable attachment the model gets a note, as from a tool that
/// failed: the result stays in the history, so refusing it would end the conversation.
pub(crate) fn result_parts(content: &Field, catalog: &mut Catalog) -> Result<Vec<Part>, ApiError> {
    if content.text().starts_with('{') {
        return Ok(vec![Part::plain(content.text().into())]);
    }
    each(content, |field| {
        match field.object().map(|part| part.kind()).as_deref() {
            Ok("tool_reference") => return Ok(Some(Part::plain(catalog.enable(field)?))),
            Ok("") => return Ok(Some(Part::plain(field.text().into()))),
            _ => {}
        }
        Ok(Some(match read(field)? {
            Reading::Part(part) => part,
            Reading::Skipped => Part::plain(field.text().into()),
            Reading::Unreadable(_) => Part::plain(left_out("A file")),
        }))
    })
}

pub(crate) fn left_out(attachment: &str) -> String {
    format!("[{attachment} is left out here, because this model cannot read it.]")
}

fn each(
    content: &Field,
    mut read: impl FnMut(&Field) -> Result<Option<Part>, ApiError>,
) -> Result<Vec<Part>, ApiError> {
    if content.is_string() {
        return Ok(vec![Part::plain(content.string()?)]);
    }
    if !content.text().starts_with('[') {
        return Err(content.wrong_type("a string or a list of parts"));
    }
    content.list(limits::MESSAGES)?.iter().filter_map(|field| read(field).transpose()).collect()
}

fn read<'a>(field: &Field<'a>) -> Result<Reading<'a>, ApiError> {
    if field.is_string() {
        return Ok(Reading::Part(Part::plain(field.string()?)));
    }
    let part = field.object()?;
    if names_stored_file(&part) {
        return Ok(Reading::Unreadable(part.require("type")?));
    }
    if let Some(url) = image_url(&part)? {
        return Ok(Reading::Part(Part { text: url, kind: Kind::Image }));
    }
    let (text, kind) = match part.kind().as_str() {
        "text" | "input_text" | "output_text" => (Some(part.require("text")?.string()?), Kind::Text),
        "refusal" => (Some(part.require("refusal")?.string()?), Kind::Text),
        // Codex passes a message between agents as the model wrote it, which only OpenAI's servers encrypt.
        "encrypted_content" => (Some(part.require("encrypted_content")?.string()?), Kind::Text),
        "document" => (document(&part)?, Kind::Document),
        "search_result" => {
            (Some(headed(&part, ["title", "source"], texts(&part.require("content")?)?)?), Kind::Document)
        }
        "file" | "input_file" => {
            (text_file(part.read("file", Field::object)?.as_ref().unwrap_or(&part))?, Kind::Document)
        }
        kind if is_attachment(kind, &part) => (None, Kind::Document),
        _ => match ["text", "content"].iter().find_map(|name| part.get(name).filter(Field::is_string)) {
            Some(text) => (Some(text.string()?), Kind::Text),
            None => return Ok(Reading::Skipped),
        },
    };
    let Some(text) = text else { return Ok(Reading::Unreadable(part.require("type")?)) };
    Ok(Reading::Part(Part { text, kind: if part.flag("span", false)? { Kind::Span } else { kind } }))
}

fn names_stored_file(part: &Object) -> bool {
    let source = part.get("source").and_then(|source| source.object().ok());
    source.as_ref().unwrap_or(part).get("file_id").is_some_and(|id| id.text() != r#""""#)
}

fn is_attachment(kind: &str, part: &Object) -> bool {
    ATTACHMENT_WORDS.iter().any(|word| kind.contains(word))
        || ATTACHMENT_MEMBERS.iter().any(|name| part.get(name).is_some())
}

/// Anthropic's `document` block, unless it is a PDF or a stored file.
fn document(block: &Object) -> Result<Option<String>, ApiError> {
    let source = block.require("source")?.object()?;
    let text = match source.require("type")?.string()?.as_str() {
        "text" => vec![source.require("data")?.string()?],
        "content" => texts(&source.require("content")?)?,
        _ => return Ok(None),
    };
    headed(block, ["title", "context"], text).map(Some)
}

/// OpenAI's file part, if it holds UTF-8 text in a `data:` URL.
fn text_file(file: &Object) -> Result<Option<String>, ApiError> {
    let url = file.read("file_data", Field::string)?.unwrap_or_default();
    let data = url.split_once(";base64,").filter(|(head, _)| *head != "data:application/pdf");
    let text = data.and_then(|(_, data)| String::from_utf8(STANDARD.decode(data).ok()?).ok());
    text.map(|text| headed(file, ["filename"], vec![text])).transpose()
}

/// Those members of `block` that it has of `headings`, and then `text`, each on a line.
fn headed<const N: usize>(block: &Object, headings: [&str; N], text: Vec<String>) -> Result<String, ApiError> {
    let headings = headings.iter().filter_map(|name| block.read(name, Field::string).transpose());
    Ok(headings.chain(text.into_iter().map(Ok)).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Content that can only be text: a string or text blocks, and no further documents.
pub(crate) fn texts(content: &Field) -> Result<Vec<String>, ApiError> {
    if content.is_string() {
        return Ok(vec![content.string()?]);
    }
    content.list(limits::MESSAGES)?.iter().map(|block| block.object()?.require("text")?.string()).collect()
}
