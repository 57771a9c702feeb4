//! Reusing a document's KV at any position.
//!
//! A span's KV is computed alone, after one start token, and cached under its own content. A request copies it into
//! blocks of its own, turning the keys to the new position, and then *repairs* the copy by recomputing some tokens in
//! their real context. The result depends on the request alone, never on what was cached.
//!
//! The spans of each *turn* of a conversation are repaired by that turn's question, so later turns change nothing before
//! them, and find the earlier ones in the cache under a name that covers the spans, the question and the policy.

mod chains;
mod depths;
mod fusion;
mod repair;

use std::ops::Range;

pub(crate) use self::chains::span_chain;
pub(crate) use self::fusion::Fusion;
pub use self::repair::{Prophet, Repair};

/// Tokens before a span while it is computed. The first token of a text draws attention that is meant for nothing in
/// particular, and a span's own first token should not be the one.
const ANCHOR_TOKENS: usize = 1;

/// The parts of a prompt whose KV may be approximate.
#[derive(Clone, Debug, PartialEq)]
pub struct Spans {
    /// Ascending, disjoint and not empty, as is the list.
    pub ranges: Vec<Range<usize>>,
    /// Where the assistant's turns begin, ascending. The end of the prompt need not be listed.
    pub replies: Vec<usize>,
    pub repair: Repair,
    /// Whether to look for [`crate::Request::repaired_chain`], which another engine has computed for this very request.
    pub imported: bool,
}

/// The spans that one turn brings.
#[derive(Clone, Debug)]
struct Turn {
    /// Their indexes among the request's.
    spans: Range<usize>,
    /// The position of the first.
    start: usize,
    /// What follows the last, up to the reply. With nothing there, the last token stands in for it.
    question: Range<usize>,
}

impl Spans {
    fn turns(&self, prompt_tokens: usize) -> Vec<Turn> {
        let end_of = |span: &Range<usize>| {
            let reply = self.replies.get(self.replies.partition_point(|&reply| reply < span.end));
            reply.map_or(prompt_tokens, |&reply| reply.min(prompt_tokens))
        };
        let mut first = 0;
        let turn = |ranges: &[Range<usize>]| {
            let (last, spans) = (&ranges[ranges.len() - 1], first..first + ranges.len());
            first = spans.end;
            Turn { spans, start: ranges[0].start, question: last.end.min(end_of(last) - 1)..end_of(last) }
        };
        self.ranges.chunk_by(|span, next| next.start < end_of(span)).map(turn).collect()
    }
}
