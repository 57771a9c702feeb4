//! Reusing a document's KV at any position.
//!
//! A span's KV is computed alone, after one start token, and cached under its own content. A request copies it into
//! blocks of its own, turning the keys to the new position, and then *repairs* the copy by recomputing some tokens in
//! their real context. The result depends on the request alone, never on what was cached.

mod fusion;
mod repair;

use std::ops::Range;

use kvloom_cache::{CacheGroup, Chain};

pub(crate) use self::fusion::Fusion;
pub use self::repair::{Prophet, Repair};
use crate::config::EngineInfo;
use crate::request::{Request, SubmitError};

/// Tokens before a span while it is computed. The first token of a text draws attention that is meant for nothing in
/// particular, and a span's own first token should not be the one.
const ANCHOR_TOKENS: usize = 1;

/// The parts of a prompt whose KV may be approximate.
#[derive(Clone, Debug, PartialEq)]
pub struct Spans {
    /// Ascending, disjoint and not empty, as is the list.
    pub ranges: Vec<Range<usize>>,
    pub repair: Repair,
    /// Whether to look for [`Request::repaired_chain`], which another engine has computed for this very request.
    pub imported: bool,
}

impl Spans {
    pub(crate) fn check(&self, prompt_tokens: usize, info: &EngineInfo) -> Result<(), SubmitError> {
        if info.cache.has(CacheGroup::Recurrent) {
            return Err(SubmitError::RecurrentSpans);
        }
        let bounds = self.ranges.iter().flat_map(|range| [range.start, range.end]).chain([prompt_tokens]);
        if self.ranges.is_empty() || self.ranges.iter().any(Range::is_empty) || !bounds.is_sorted() {
            return Err(SubmitError::BadSpans);
        }
        let longest = self.ranges.iter().map(Range::len).max().unwrap_or(0);
        if !fit_together(prompt_tokens, ANCHOR_TOKENS + longest, info) {
            let pool_tokens = info.num_blocks * info.block_size;
            return Err(SubmitError::SpanTooLarge { span_tokens: longest, prompt_tokens, pool_tokens });
        }
        Ok(())
    }
}

/// A copy needs its source and its destination in the pool at once.
fn fit_together(first: usize, second: usize, info: &EngineInfo) -> bool {
    first.div_ceil(info.block_size) + second.div_ceil(info.block_size) <= info.num_blocks
}

/// The names under which a request's KV is cached, stored and transferred.
impl Request {
    /// The prompt, of which only what precedes the first span is shared with others.
    pub fn chain(&self, info: &EngineInfo) -> Chain {
        let exact = self.spans.as_ref().map_or(usize::MAX, |spans| spans.ranges[0].start);
        Chain::exact_until(exact, info.block_size, self.salt.as_deref(), self.prompt.clone())
            .with_images(self.images.keys())
    }

    pub fn span_chains(&self, info: &EngineInfo) -> impl Iterator<Item = Chain> {
        self.spans.iter().flat_map(|spans| &spans.ranges).map(|range| {
            let tokens = [&[info.start_token; ANCHOR_TOKENS], &self.prompt[range.clone()]].concat();
            Chain::closed(b"span", info.block_size, self.salt.as_deref(), tokens)
        })
    }

    /// The whole prompt after its repair, if it has spans and can be copied. Every token may have steered the repair of
    /// every other, so all of them are in the label.
    pub fn repaired_chain(&self, info: &EngineInfo) -> Option<Chain> {
        let len = self.prompt.len();
        let Spans { ranges, repair, .. } = self.spans.as_ref().filter(|_| fit_together(len, len, info))?;
        let label = format!("repaired {ranges:?} {repair:?} {:?} {:?}", self.prompt, self.images.keys());
        Some(Chain::closed(label.as_bytes(), info.block_size, self.salt.as_deref(), self.prompt.clone()))
    }
}
