//! Finding spans in the prompts of clients that mark none.

use std::ops::Range;

use super::{Passage, paragraphs};
use crate::Conversation;

/// The operator's leave to treat documents as spans. It changes how a prompt is cut into tokens, never its text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AutoSpans(Separator);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Separator {
    #[default]
    None,
    /// Ordinary text is full of these, so only what looks like a document counts.
    LineBreaks { ends_every_line: bool },
    /// A marker as it was typed, and with its escapes read. Neither is empty.
    Marker([String; 2]),
}

/// Who wrote a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    System,
    /// The user, or a tool.
    User,
    Assistant,
}

impl AutoSpans {
    /// An empty separator is none. `\n`, `\r`, `\t` and `\\` in it are escapes.
    pub fn new(separator: &str) -> Self {
        let unescape = |piece: &str| piece.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t");
        let unescaped = separator.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\");
        Self(match &*unescaped.replace("\r\n", "\n") {
            "" => Separator::None,
            breaks @ ("\n" | "\n\n") => Separator::LineBreaks { ends_every_line: breaks == "\n" },
            _ => Separator::Marker([separator.into(), unescaped]),
        })
    }

    /// The documents in a text. What the assistant wrote has none: its KV is cached as it was generated.
    pub fn find(&self, text: &str, speaker: Speaker) -> Vec<Range<usize>> {
        match &self.0 {
            Separator::LineBreaks { ends_every_line } if speaker != Speaker::Assistant => {
                paragraphs::documents(text, *ends_every_line, speaker == Speaker::System)
            }
            Separator::Marker(spellings) if speaker != Speaker::Assistant => {
                let found = spellings.iter().map(|marker| between(text, marker));
                found.into_iter().find(|spans| !spans.is_empty()).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    /// The spans that [`Self::find`] makes of `document` when a prompt cites it.
    pub fn spans_of(&self, document: &str) -> Vec<String> {
        match &self.0 {
            Separator::None => vec![document.into()],
            Separator::LineBreaks { ends_every_line } => {
                paragraphs::of_document(document, *ends_every_line).map(Into::into).collect()
            }
            Separator::Marker([_, marker]) => vec![[document, marker].concat()],
        }
    }

    /// Marks each message's document blocks, or else the documents in its text, unless the client marked spans.
    pub fn mark(&self, conversation: &mut Conversation) {
        if !conversation.spans.is_empty() {
            return;
        }
        let mut documents = conversation.documents.iter().cloned().peekable();
        for (message, fields) in conversation.messages.iter().enumerate() {
            let before = conversation.spans.len();
            conversation.spans.extend(std::iter::from_fn(|| documents.next_if(|document| document.message == message)));
            if conversation.spans.len() == before {
                let speaker = match fields["role"].as_str() {
                    Some("system" | "developer") => Speaker::System,
                    Some("assistant") => Speaker::Assistant,
                    _ => Speaker::User,
                };
                let found = self.find(fields["content"].as_str().unwrap_or_default(), speaker);
                conversation.spans.extend(found.into_iter().map(|bytes| Passage { message, bytes }));
            }
        }
    }
}

/// What lies between two markers is a document. Its span takes in the marker that follows it.
fn between(text: &str, marker: &str) -> Vec<Range<usize>> {
    let ends: Vec<_> = text.match_indices(marker).map(|(start, _)| start + marker.len()).collect();
    ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
