//! Reads the usage of a reply or a stream event, in any API's shape.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;

use crate::json::outline::Raw;

/// The members that hold token counts, with their quotes. The second is that of SGLang's `/generate`.
pub(super) const USAGE_KEYS: [&[u8]; 2] = [br#""usage""#, br#""meta_info""#];
static FINDERS: LazyLock<[Finder; 2]> = LazyLock::new(|| USAGE_KEYS.map(Finder::new));

/// The token counts that a worker reports. One that is absent, or is not a whole number, is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReportedUsage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u64>,
    pub completion_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// Span tokens that were repaired. They are not among the cached ones.
    pub recomputed_tokens: Option<u64>,
    /// Prompt tokens that were newly written to the cache.
    pub written_tokens: Option<u64>,
}

/// What a worker saved on a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    pub cached_tokens: u64,
    /// Span tokens that were repaired, from a worker that counts them.
    pub recomputed_tokens: Option<u64>,
    /// Prompt tokens that were newly written to the cache, from a worker that counts them.
    pub written_tokens: Option<u64>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Event<'a> {
    meta_info: Raw<'a>,
    usage: Raw<'a>,
    /// Events of the Responses API hold a whole reply under `response`, and those of the Messages API under `message`.
    #[serde(alias = "message")]
    response: Option<Envelope<'a>>,
}

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Envelope<'a> {
    usage: Raw<'a>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Counts<'a> {
    prompt_tokens: Raw<'a>,
    completion_tokens: Raw<'a>,
    prompt_tokens_details: Raw<'a>,
    /// Only SGLang's `/generate` has it here.
    cached_tokens: Raw<'a>,
    input_tokens: Raw<'a>,
    output_tokens: Raw<'a>,
    input_tokens_details: Raw<'a>,
    /// The Messages API leaves tokens read from the cache, and those written to it, out of `input_tokens`.
    cache_read_input_tokens: Raw<'a>,
    cache_creation_input_tokens: Raw<'a>,
}

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Details<'a> {
    cached_tokens: Raw<'a>,
    recomputed_tokens: Raw<'a>,
    #[serde(alias = "cache_write_tokens")]
    created_cache_tokens: Raw<'a>,
}

impl ReportedUsage {
    /// Reads a whole reply, or the data of one stream event. `None` if it has no usage.
    pub fn read(reply: &[u8]) -> Option<Self> {
        let event: Event = serde_json::from_slice(Some(reply).filter(|reply| may_have_usage(reply))?).ok()?;
        let usage = event.usage.or(event.meta_info).or_else(|| event.response?.usage)?.get();
        usage.starts_with('{').then(|| Self::from_object(usage.as_bytes()))
    }

    /// Reads the value of a `usage` member.
    pub(super) fn from_object(usage: &[u8]) -> Self {
        fn details(raw: Raw<'_>) -> Details<'_> {
            raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
        }
        let count = |raw: Raw| raw?.get().parse::<u64>().ok();
        let counts: Counts = serde_json::from_slice(usage).unwrap_or_default();
        let (prompt, input) = (details(counts.prompt_tokens_details), details(counts.input_tokens_details));
        let (read, written) = (count(counts.cache_read_input_tokens), count(counts.cache_creation_input_tokens));
        let whole_input = |rest| read.into_iter().chain(written).fold(rest, u64::saturating_add);
        Self {
            prompt_tokens: count(counts.prompt_tokens).or(count(counts.input_tokens).map(whole_input)),
            completion_tokens: count(counts.completion_tokens).or(count(counts.output_tokens)),
            cached_tokens: count(input.cached_tokens).or(read).or(count(prompt.cached_tokens.or(counts.cached_tokens))),
            recomputed_tokens: count(prompt.recomputed_tokens),
            written_tokens: count(input.created_cache_tokens).or(written).or(count(prompt.created_cache_tokens)),
        }
    }

    /// Applies a later event's usage. A Messages stream may count the prompt at its start, and only the output at its end.
    pub(super) fn updated(self, later: Self) -> Self {
        Self {
            prompt_tokens: later.prompt_tokens.or(self.prompt_tokens),
            completion_tokens: later.completion_tokens.or(self.completion_tokens),
            cached_tokens: later.cached_tokens.or(self.cached_tokens),
            recomputed_tokens: later.recomputed_tokens.or(self.recomputed_tokens),
            written_tokens: later.written_tokens.or(self.written_tokens),
        }
    }

    /// A usage that names no cached tokens has none.
    pub fn reuse(self) -> Reuse {
        let Self { cached_tokens, recomputed_tokens, written_tokens, .. } = self;
        Reuse { cached_tokens: cached_tokens.unwrap_or(0), recomputed_tokens, written_tokens }
    }
}

/// Whether the text has a `usage` whose value is an object, at any depth. This costs far less than parsing it.
pub(super) fn may_have_usage(text: &[u8]) -> bool {
    let mut ends = FINDERS.iter().flat_map(|key| key.find_iter(text).map(|start| start + key.needle().len()));
    ends.any(|end| {
        let value = text[end..].trim_ascii_start().strip_prefix(b":");
        value.is_some_and(|value| value.trim_ascii_start().starts_with(b"{"))
    })
}
