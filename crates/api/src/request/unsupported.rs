//! Features of the APIs that kvloom lacks. Ignoring one would silently change the answer.

use crate::ApiError;
use crate::error::excerpt;
use crate::json::{Field, Object};

/// A field that asks for a feature by having any value but an empty one, and that feature.
type Switch = (&'static str, &'static str);

const PROMPT_SWITCHES: [Switch; 4] = [
    ("suffix", "insertion before a suffix"),
    ("truncate_prompt_tokens", "prompt truncation"),
    ("prompt_embeds", "embeddings as input"),
    ("chat_template", "a chat template in the request"),
];

const OUTPUT_SWITCHES: [Switch; 6] = [
    ("functions", "the older form of `tools`"),
    ("use_beam_search", "beam search"),
    ("allowed_token_ids", "a restricted vocabulary"),
    ("bad_words", "a restricted vocabulary"),
    ("logprob_token_ids", "logprobs of chosen tokens"),
    ("audio", "audio output"),
];

/// Refuses what the APIs spell alike.
pub(crate) fn refuse(body: &Object) -> Result<(), ApiError> {
    refuse_prompt_features(body)?;
    refuse_switches(body, &OUTPUT_SWITCHES)
}

pub(crate) fn refuse_prompt_features(body: &Object) -> Result<(), ApiError> {
    refuse_switches(body, &PROMPT_SWITCHES)
}

pub(crate) fn refuse_switches(body: &Object, switches: &[Switch]) -> Result<(), ApiError> {
    for (name, feature) in switches {
        if let Some(field) = body.get(name).filter(|field| !is_empty(field)) {
            return Err(error(&field, feature));
        }
    }
    Ok(())
}

/// The error for the `type` of a content part or an input item.
pub(crate) fn kind(kind: &Field) -> ApiError {
    error(kind, &format!("content of type {}", excerpt(kind.text())))
}

fn error(field: &Field, feature: &str) -> ApiError {
    field.invalid(format_args!("asks for {feature}, which is not supported"))
}

fn is_empty(field: &Field) -> bool {
    let inside = |open, close| field.text().strip_prefix(open)?.strip_suffix(close);
    let members = inside('[', ']').or_else(|| inside('{', '}'));
    matches!(field.text(), "false" | r#""""#) || members.is_some_and(|members| members.trim().is_empty())
}
