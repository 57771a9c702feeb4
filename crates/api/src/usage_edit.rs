//! Where each API's replies say how much of the prompt was reused, for a proxy that knows better than the worker.

use crate::{ApiType, JsonObject};

const USAGE: &str = "usage";
/// vLLM has it on three APIs, and kvloom's workers on all five.
const PROMPT_DETAILS: &str = "prompt_tokens_details";
const INPUT_DETAILS: &str = "input_tokens_details";
const CACHED: &str = "cached_tokens";
const RECOMPUTED: &str = "recomputed_tokens";
const CREATED: &str = "created_cache_tokens";
const WRITTEN: &str = "cache_write_tokens";
const INPUT: &str = "input_tokens";
const CACHE_READ: &str = "cache_read_input_tokens";
const CACHE_CREATION: &str = "cache_creation_input_tokens";

/// What a worker saved on a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    pub cached_tokens: u64,
    /// Span tokens that were repaired, from a worker that counts them.
    pub recomputed_tokens: Option<u64>,
    /// Tokens that were newly cached, likewise.
    pub written_tokens: Option<u64>,
}

impl ApiType {
    /// Reads a reply or a stream event. `None` if it has no usage; a usage that names no cached tokens has none.
    pub fn reuse(self, reply: &JsonObject) -> Option<Reuse> {
        let usage = reply.object(USAGE).or_else(|| reply.object(self.event_envelope()?)?.object(USAGE))?;
        let details = usage.object(PROMPT_DETAILS).unwrap_or_default();
        let (own, written_tokens) = match self {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => (None, details.get(CREATED)),
            ApiType::Responses => {
                let details = usage.object(INPUT_DETAILS).unwrap_or_default();
                (details.get(CACHED), details.get(WRITTEN))
            }
            ApiType::Messages => (usage.get(CACHE_READ), usage.get(CACHE_CREATION)),
        };
        let cached_tokens = own.or_else(|| details.get(CACHED)).unwrap_or(0);
        Some(Reuse { cached_tokens, recomputed_tokens: details.get(RECOMPUTED), written_tokens })
    }

    /// Writes `reuse` into the usage of a reply or a stream event, though never more tokens than the prompt has.
    pub fn set_reuse(self, reply: &mut JsonObject, reuse: Reuse) {
        let set = |holder: &mut JsonObject| holder.edit_existing(USAGE, |usage| self.set_in_usage(usage, reuse));
        set(reply);
        if let Some(envelope) = self.event_envelope() {
            reply.edit_existing(envelope, set);
        }
    }

    /// The member under which some stream events hold a whole reply.
    fn event_envelope(self) -> Option<&'static str> {
        match self {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => None,
            ApiType::Responses => Some("response"),
            ApiType::Messages => Some("message"),
        }
    }

    fn set_in_usage(self, usage: &mut JsonObject, reuse: Reuse) {
        let prompt_tokens = self.prompt_tokens(usage);
        let cached = reuse.cached_tokens.min(prompt_tokens.unwrap_or(u64::MAX));
        let set_counts = |details: &mut JsonObject, written_name| {
            details.set(CACHED, cached);
            if let Some(written) = reuse.written_tokens.filter(|_| details.contains(written_name)) {
                details.set(written_name, written);
            }
        };
        let set_details = |details: &mut JsonObject| {
            set_counts(details, CREATED);
            if let Some(recomputed) = reuse.recomputed_tokens {
                details.set(RECOMPUTED, recomputed);
            }
        };
        match self {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => usage.edit(PROMPT_DETAILS, set_details),
            ApiType::Responses => {
                usage.edit(INPUT_DETAILS, |details| set_counts(details, WRITTEN));
                usage.edit_existing(PROMPT_DETAILS, set_details);
            }
            ApiType::Messages => {
                if let Some(prompt_tokens) = prompt_tokens {
                    share_out(usage, prompt_tokens, cached, reuse.written_tokens);
                }
                usage.edit_existing(PROMPT_DETAILS, set_details);
            }
        }
    }

    fn prompt_tokens(self, usage: &JsonObject) -> Option<u64> {
        match self {
            ApiType::Chat | ApiType::Completions | ApiType::Generate => usage.get("prompt_tokens"),
            ApiType::Responses => usage.get(INPUT),
            ApiType::Messages => {
                let in_cache = [CACHE_READ, CACHE_CREATION].into_iter().filter_map(|name| usage.get(name));
                Some(in_cache.fold(usage.get(INPUT)?, u64::saturating_add))
            }
        }
    }
}

/// The Messages API divides a prompt into tokens read from the cache, tokens written to it, and the rest.
fn share_out(usage: &mut JsonObject, prompt_tokens: u64, cached: u64, written: Option<u64>) {
    let mut rest = prompt_tokens - cached;
    if let Some(created) = usage.get::<u64>(CACHE_CREATION).map(|own| written.unwrap_or(own).min(rest)) {
        usage.set(CACHE_CREATION, created);
        rest -= created;
    }
    usage.set(INPUT, rest);
    usage.set(CACHE_READ, cached);
}
