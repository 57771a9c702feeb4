//! Finds the usage at the end of a reply, streamed or not, in any API's shape.

use std::sync::LazyLock;

use kvloom_route::{Tokens, Usage};
use memchr::memmem::FinderRev;
use serde::Deserialize;

/// Within a string its quotes would be escaped, so generated text cannot pass for it.
const KEY: &str = r#""usage""#;
static FINDER: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new(KEY));

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<Tokens>,
    input_tokens: Option<Tokens>,
    #[serde(alias = "output_tokens")]
    completion_tokens: Option<Tokens>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    /// The Messages API leaves these two out of `input_tokens`.
    cache_read_input_tokens: Option<Tokens>,
    cache_creation_input_tokens: Option<Tokens>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<Tokens>,
    /// Repaired tokens of spans. They are no sign that the cache lacked anything.
    recomputed_tokens: Option<Tokens>,
}

fn last_counts(reply: &[u8]) -> Option<Counts> {
    let value = reply[FINDER.rfind(reply)? + KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
    Counts::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
}

pub(super) fn last_repaired(reply: &[u8]) -> Tokens {
    last_counts(reply).and_then(|counts| counts.prompt_tokens_details?.recomputed_tokens).unwrap_or(0)
}

/// Repaired tokens count as cached.
pub(crate) fn last_usage(reply: &[u8]) -> Option<Usage> {
    let counts = last_counts(reply)?;
    let in_cache = [counts.cache_read_input_tokens, counts.cache_creation_input_tokens].into_iter().flatten();
    let details = counts.prompt_tokens_details.or(counts.input_tokens_details);
    let repaired = details.as_ref().and_then(|details| details.recomputed_tokens).unwrap_or(0);
    let cached = details.and_then(|details| details.cached_tokens).or(counts.cache_read_input_tokens);
    Some(Usage {
        prompt: counts.prompt_tokens.or_else(|| Some(in_cache.fold(counts.input_tokens?, Tokens::saturating_add)))?,
        cached: cached.map(|cached| cached.saturating_add(repaired)),
        output: counts.completion_tokens.unwrap_or(0),
    })
}
