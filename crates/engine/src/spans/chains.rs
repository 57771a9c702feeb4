//! Checks a request's spans, and names the KV of its prompt and of each span.

use std::ops::Range;

use kvloom_cache::{CacheGroup, Chain, RepairKey};

use super::{ANCHOR_TOKENS, Spans, Turn};
use crate::config::EngineInfo;
use crate::request::{Request, SubmitError};

/// Part of the name of all repaired KV, on disk and in transfers. Raise it when a policy comes to choose other tokens.
const REPAIR_VERSION: u32 = 2;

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

/// The name of a span's own KV.
pub(crate) fn span_chain(tokens: &[u32], salt: Option<&str>, info: &EngineInfo) -> Chain {
    Chain::closed(b"span", info.block_size, salt, [&[info.start_token; ANCHOR_TOKENS], tokens].concat())
}

/// The names under which a request's KV is cached, stored and transferred.
impl Request {
    /// The prompt. From a turn's first span on, only requests with the same spans, question and policy share it.
    pub fn chain(&self, info: &EngineInfo) -> Chain {
        let (len, images) = (self.prompt.len(), self.images.keys());
        let (mut shared, mut repairs) = (usize::MAX, Vec::new());
        if let Some(all @ Spans { ranges, repair, .. }) = &self.spans {
            for Turn { spans, start, question } in all.turns(len) {
                // No later turn can match a prompt that ends in a span, so a second copy of the span is not kept.
                shared = if ranges[spans.end - 1].end == len { start } else { shared };
                let (ranges, tokens) = (&ranges[spans], &self.prompt[start..question.end]);
                let images = Vec::from_iter(images.iter().filter(|image| image.tokens.start < question.end));
                let label = format!("{REPAIR_VERSION} {ranges:?} {repair:?} {tokens:?} {images:?}");
                repairs.push(RepairKey::new(label.as_bytes(), start..question.start));
            }
        }
        let chain = Chain::exact_until(shared, info.block_size, self.salt.as_deref(), self.prompt.clone());
        chain.with_images(images).with_repairs(repairs)
    }

    /// The spans that computing the prompt from position `resumed` on needs, or all from 0.
    pub fn span_chains(&self, resumed: usize, info: &EngineInfo) -> impl Iterator<Item = Chain> {
        let needed = self.spans.iter().flat_map(|spans| &spans.ranges).filter(move |range| range.start >= resumed);
        needed.map(|range| span_chain(&self.prompt[range.clone()], self.salt.as_deref(), info))
    }

    /// A copy of the whole prompt after its repair, for another engine to carry on from. It is needed only if the last
    /// question is so short that handing over [`Self::chain`] would stop within a repair.
    pub fn repaired_chain(&self, info: &EngineInfo) -> Option<Chain> {
        let len = self.prompt.len();
        let Spans { ranges, replies, repair, .. } = self.spans.as_ref().filter(|_| fit_together(len, len, info))?;
        let chain = self.chain(info);
        let handed_over = chain.reusable().len().min(info.handover_checkpoint(len).unwrap_or(usize::MAX));
        (handed_over * info.block_size < chain.repairs_end()).then(|| {
            let (prompt, images) = (&self.prompt, self.images.keys());
            let label = format!("{REPAIR_VERSION} {ranges:?} {replies:?} {repair:?} {prompt:?} {images:?}");
            Chain::closed(label.as_bytes(), info.block_size, self.salt.as_deref(), prompt.clone())
        })
    }
}
