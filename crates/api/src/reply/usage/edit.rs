//! Rewrites how much of the prompt a reply says was reused, for a proxy that knows better than the worker.

use super::reported::{ReportedUsage, Reuse};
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

impl ApiType {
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
        let prompt_tokens = ReportedUsage::from_object(&usage.to_bytes()).prompt_tokens;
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
