//! vLLM's `--speculative-config`.

use std::num::NonZeroU8;

use kvloom_engine::Lookup;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "snake_case", deny_unknown_fields)]
enum Config {
    Ngram {
        num_speculative_tokens: Option<NonZeroU8>,
        prompt_lookup_min: Option<NonZeroU8>,
        prompt_lookup_max: Option<NonZeroU8>,
    },
}

pub(crate) fn parse(json: &str) -> anyhow::Result<Lookup> {
    let Config::Ngram { num_speculative_tokens, prompt_lookup_min, prompt_lookup_max } = serde_json::from_str(json)?;
    let or = |value: Option<NonZeroU8>, default: usize| value.map_or(default, |value| value.get().into());
    let default = Lookup::default();
    let full_match = or(prompt_lookup_max, default.full_match.max(or(prompt_lookup_min, 0)));
    let least_match = or(prompt_lookup_min, default.least_match.min(full_match));
    anyhow::ensure!(least_match <= full_match, "prompt_lookup_min is above prompt_lookup_max");
    Ok(Lookup { tokens: or(num_speculative_tokens, default.tokens), least_match, full_match })
}
