//! vLLM's `--speculative-config`.

use std::num::NonZeroU8;

use anyhow::{bail, ensure};
use kvloom_engine::Lookup;
use kvloom_model::Precision;
use serde::Deserialize;

/// The most guesses of a draft model for a sequence in one step, unless the flag says. It makes fewer when it is unsure.
const DRAFT_TOKENS: usize = 7;

#[derive(Clone)]
pub(crate) enum Speculation {
    Lookup(Lookup),
    Draft(DraftFlags),
}

#[derive(Clone)]
pub(crate) struct DraftFlags {
    pub(crate) model: String,
    pub(crate) revision: Option<String>,
    /// `None` leaves the choice to the engine.
    pub(crate) precision: Option<Precision>,
    pub(crate) tokens: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    method: Option<Method>,
    num_speculative_tokens: Option<NonZeroU8>,
    prompt_lookup_min: Option<NonZeroU8>,
    prompt_lookup_max: Option<NonZeroU8>,
    model: Option<String>,
    revision: Option<String>,
    quantization: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Method {
    Ngram,
    DraftModel,
}

pub(crate) fn parse(json: &str) -> anyhow::Result<Speculation> {
    let Config { method, num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, model, revision, quantization } =
        serde_json::from_str(json)?;
    let or = |value: Option<NonZeroU8>, default: usize| value.map_or(default, |value| value.get().into());
    match (method, model) {
        (Some(Method::Ngram), None) => {
            ensure!(revision.is_none() && quantization.is_none(), "revision and quantization are for a draft model");
            let default = Lookup::default();
            let full_match = or(prompt_lookup_max, default.full_match.max(or(prompt_lookup_min, 0)));
            let least_match = or(prompt_lookup_min, default.least_match.min(full_match));
            ensure!(least_match <= full_match, "prompt_lookup_min is above prompt_lookup_max");
            Ok(Speculation::Lookup(Lookup {
                tokens: or(num_speculative_tokens, default.tokens),
                least_match,
                full_match,
            }))
        }
        (Some(Method::DraftModel) | None, Some(model)) => {
            ensure!(
                prompt_lookup_min.or(prompt_lookup_max).is_none(),
                "prompt_lookup_min and _max are for the method ngram"
            );
            let precision = quantization.map(|name| name.parse().map_err(anyhow::Error::msg)).transpose()?;
            Ok(Speculation::Draft(DraftFlags {
                model,
                revision,
                precision,
                tokens: or(num_speculative_tokens, DRAFT_TOKENS),
            }))
        }
        _ => bail!(r#"give either a draft model, as in {{"model": "MODEL"}}, or {{"method": "ngram"}}"#),
    }
}
