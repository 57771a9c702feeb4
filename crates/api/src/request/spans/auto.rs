//! Finding spans in the prompts of clients that mark none.

use std::ops::Range;

use super::Passage;
use crate::Conversation;

/// The operator's leave to treat documents as spans. It changes how a prompt is cut into tokens, never its text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AutoSpans {
    /// Not empty.
    pub separator: Option<String>,
}

impl AutoSpans {
    /// An empty separator is none.
    pub fn new(separator: &str) -> Self {
        Self { separator: (!separator.is_empty()).then(|| separator.to_owned()) }
    }

    /// What lies between two separators is a document. Its span takes in the separator that follows it.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        let separators = self.separator.iter().flat_map(|separator| text.match_indices(separator));
        let ends: Vec<_> = separators.map(|(start, separator)| start + separator.len()).collect();
        ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Marks each message's document blocks, or else what its separators enclose, unless the client marked spans.
    pub fn mark(&self, conversation: &mut Conversation) {
        if !conversation.spans.is_empty() {
            return;
        }
        let mut documents = conversation.documents.iter().cloned().peekable();
        for (message, fields) in conversation.messages.iter().enumerate() {
            let before = conversation.spans.len();
            conversation.spans.extend(std::iter::from_fn(|| documents.next_if(|document| document.message == message)));
            if conversation.spans.len() == before {
                let found = self.find(fields["content"].as_str().unwrap_or_default());
                conversation.spans.extend(found.into_iter().map(|bytes| Passage { message, bytes }));
            }
        }
    }
}
