//! The parts of a request that say which of its text is spans.

use std::ops::Range;

use kvloom_api::outline::{Outline, Raw};
use kvloom_api::{Offsets, ReusePolicy};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Default)]
pub(super) struct Settings {
    /// The worker is to compute the spans in place, as any other text.
    pub exact: bool,
    offsets: Option<Offsets>,
}

/// Generate also takes the settings in its `sampling_params`, and in the `extra_args` of those.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Holder<'a> {
    kv_reuse: Raw<'a>,
    span_starts: Raw<'a>,
    cross_span_starts: Raw<'a>,
    extra_args: Raw<'a>,
}

#[derive(Deserialize)]
struct Reuse {
    policy: String,
}

impl Settings {
    pub(super) fn read<'a>(
        outline: &Outline,
        kv_reuse: Raw<'a>,
        span_starts: Raw<'a>,
        cross_span_starts: Raw<'a>,
        params: Raw<'a>,
    ) -> Self {
        let holder =
            |raw: Raw<'a>| raw.and_then(|raw| serde_json::from_str::<Holder>(raw.get()).ok()).unwrap_or_default();
        let params = holder(params);
        let extra_args = holder(params.extra_args);
        let holders = [params, extra_args, Holder { kv_reuse, span_starts, cross_span_starts, extra_args: None }];
        let reuse = outline.parse::<Reuse>(holders.iter().find_map(|holder| holder.kv_reuse));
        let offsets = holders.iter().find_map(|holder| {
            Some(Offsets {
                span_starts: outline.parse(holder.span_starts)?,
                cross_span_starts: outline.parse(holder.cross_span_starts).unwrap_or_default(),
            })
        });
        Self { exact: reuse.is_some_and(|reuse| reuse.policy == ReusePolicy::Exact.name()), offsets }
    }

    /// Offsets that the worker will refuse give none.
    pub(super) fn token_spans(&self, prompt_tokens: impl FnOnce() -> usize) -> Vec<Range<usize>> {
        let offsets = self.offsets.as_ref().filter(|_| !self.exact);
        offsets.and_then(|offsets| offsets.spans(prompt_tokens()).ok()).unwrap_or_default()
    }
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Source<'a> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "content")]
    data: &'a RawValue,
}

#[derive(Deserialize)]
struct Block {
    text: String,
}

/// The text of Anthropic's `document` block, as a worker joins it. An image's source gives none.
pub(super) fn document_text(outline: &Outline, title: Raw, context: Raw, source: &RawValue) -> Option<String> {
    let Source { kind, data } = serde_json::from_str(source.get()).ok()?;
    matches!(&*kind, "text" | "content").then_some(())?;
    let mut lines: Vec<String> =
        [title, context, Some(data)].into_iter().filter_map(|text| outline.parse(text)).collect();
    lines.extend(outline.parse::<Vec<Block>>(Some(data)).into_iter().flatten().map(|block| block.text));
    Some(lines.join("\n"))
}
