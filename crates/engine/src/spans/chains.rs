//! Checks a request's spans, and names the KV of its prompt and of each span.

use std::ops::Range;

use kvloom_cache::{CacheGroup, Chain};

use super::{ANCHOR_TOKENS, Spans};
use crate::config::EngineInfo;
use crate::request::{Request, SubmitError};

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
