//! Spans in a prompt of token ids.

use std::ops::Range;

use serde::Serialize;

use crate::json::{Field, Object};
use crate::{ApiError, Prompt, limits};

const STARTS: &str = "span_starts";
const CROSS_STARTS: &str = "cross_span_starts";

/// A span runs from its start to the next offset of either kind, or to the end of the prompt.
#[derive(Default, Serialize)]
pub struct Offsets {
    pub span_starts: Vec<usize>,
    /// Where text that depends on its context resumes.
    pub cross_span_starts: Vec<usize>,
}

impl Offsets {
    pub(crate) fn of(spans: &[Range<usize>]) -> Offsets {
        let span_starts: Vec<_> = spans.iter().map(|span| span.start).collect();
        let ends = spans.iter().map(|span| span.end).filter(|end| span_starts.binary_search(end).is_err());
        Offsets { cross_span_starts: ends.collect(), span_starts }
    }

    /// The spans that `holder` gives for `prompts`.
    pub(crate) fn read(holder: &Object, prompts: &[Prompt]) -> Result<Vec<Range<usize>>, ApiError> {
        let list = |name| Ok::<_, ApiError>(holder.read(name, ascending)?.unwrap_or_default());
        let offsets = Offsets { span_starts: list(STARTS)?, cross_span_starts: list(CROSS_STARTS)? };
        match prompts {
            _ if offsets.span_starts.is_empty() && offsets.cross_span_starts.is_empty() => Ok(Vec::new()),
            [Prompt::Tokens(ids)] => offsets.spans(ids.len()),
            _ => Err(ApiError::bad_value(STARTS, format!("`{STARTS}` needs one prompt, given as token ids."))),
        }
    }

    /// In a prompt of `len` tokens.
    pub fn spans(&self, len: usize) -> Result<Vec<Range<usize>>, ApiError> {
        let fault =
            |param, offset, fault: &str| ApiError::bad_value(param, format!("`{param}` has {offset}, {fault}."));
        let outside = format!("which is outside the prompt of {len} tokens");
        let mut crosses = self.cross_span_starts.iter().copied().peekable();
        let mut spans = Vec::new();
        for (index, &start) in self.span_starts.iter().enumerate() {
            if start >= len {
                return Err(fault(STARTS, start, &outside));
            }
            if crosses.peek().is_some_and(|&cross| cross <= start) {
                break;
            }
            let next = self.span_starts.get(index + 1).copied().unwrap_or(len + 1);
            spans.push(start..crosses.next_if(|&cross| cross < next).unwrap_or(next.min(len)));
        }
        match crosses.next() {
            None => Ok(spans),
            Some(cross) if cross > len => Err(fault(CROSS_STARTS, cross, &outside)),
            Some(cross) => Err(fault(CROSS_STARTS, cross, "which ends no span or overlaps the start of one")),
        }
    }
}

fn ascending(field: &Field) -> Result<Vec<usize>, ApiError> {
    let offsets =
        field.list(limits::SPANS)?.iter().map(|offset| offset.count(0..=usize::MAX)).collect::<Result<Vec<_>, _>>()?;
    if offsets.is_sorted_by(|a, b| a < b) {
        Ok(offsets)
    } else {
        Err(field.invalid("must ascend, so that no spans overlap"))
    }
}
