//! Following spans through a chat template, which may put a message anywhere, or nowhere.

use kvloom_api::{MarkedText, Passage};
use serde_json::{Map, Value};

use crate::PromptError;

/// A word that no prompt has, which stands on both sides of each span while the template runs.
pub(crate) struct Mark(String);

impl Mark {
    pub(crate) fn new() -> Mark {
        Mark(format!("KVLOOM{:032x}", fastrand::u128(..)))
    }

    pub(crate) fn insert(&self, messages: &mut [Map<String, Value>], spans: &[Passage]) {
        for spans in spans.chunk_by(|a, b| a.message == b.message) {
            let Some(Value::String(content)) = messages[spans[0].message].get_mut("content") else { continue };
            let edges = spans.iter().flat_map(|span| [span.bytes.start, span.bytes.end]);
            let edges: Vec<_> = [0].into_iter().chain(edges).chain([content.len()]).collect();
            *content = edges.windows(2).map(|pair| &content[pair[0]..pair[1]]).collect::<Vec<_>>().join(&self.0);
        }
    }

    /// The message of `place`, and the byte at which it starts once `spans` have been inserted.
    pub(crate) fn follow(&self, place: &Passage, spans: &[Passage]) -> (usize, usize) {
        let at = place.bytes.start;
        let own = spans.iter().filter(|span| span.message == place.message);
        let edges: usize = own.map(|span| usize::from(span.bytes.start < at) + usize::from(span.bytes.end <= at)).sum();
        (place.message, at + edges * self.0.len())
    }

    pub(crate) fn remove(&self, rendered: &str) -> Result<MarkedText, PromptError> {
        let (mut marked, mut inside) = (MarkedText::default(), true);
        for piece in rendered.split(&self.0) {
            inside = !inside;
            let start = marked.text.len();
            marked.text += piece;
            marked.spans.extend(inside.then_some(start..marked.text.len()));
        }
        if inside { Err(PromptError::CutSpan) } else { Ok(marked) }
    }
}
