//! Features of OpenAI's and vLLM's APIs that kvloom lacks. Ignoring one would silently change the answer.

use crate::ApiError;
use crate::json::{Field, Object};

/// Fields that ask for a feature by having any value but an empty one.
const SWITCHES: [(&str, &str); 14] = [
    ("structured_outputs", "structured output"),
    ("guided_json", "structured output"),
    ("guided_regex", "structured output"),
    ("guided_choice", "structured output"),
    ("guided_grammar", "structured output"),
    ("suffix", "insertion before a suffix"),
    ("use_beam_search", "beam search"),
    ("allowed_token_ids", "a restricted vocabulary"),
    ("bad_words", "a restricted vocabulary"),
    ("logprob_token_ids", "logprobs of chosen tokens"),
    ("truncate_prompt_tokens", "prompt truncation"),
    ("prompt_embeds", "embeddings as input"),
    ("chat_template", "a chat template in the request"),
    ("audio", "audio output"),
];

pub(crate) fn refuse(body: &Object) -> Result<(), ApiError> {
    for (name, feature) in SWITCHES {
        if let Some(field) = body.get(name).filter(|field| !is_empty(field)) {
            return Err(error(&field, feature));
        }
    }
    for name in ["tool_choice", "function_call"] {
        if let Some(field) = body.get(name).filter(|field| !matches!(field.text(), r#""none""# | r#""auto""#)) {
            return Err(error(&field, "a forced tool call"));
        }
    }
    if let Some(format) = body.get("response_format")
        && format.object()?.require("type")?.string()? != "text"
    {
        return Err(error(&format, "structured output"));
    }
    Ok(())
}

pub(crate) fn error(field: &Field, feature: &str) -> ApiError {
    field.invalid(format_args!("asks for {feature}, which is not supported"))
}

fn is_empty(field: &Field) -> bool {
    let inside = |open, close| field.text().strip_prefix(open)?.strip_suffix(close);
    let members = inside('[', ']').or_else(|| inside('{', '}'));
    matches!(field.text(), "false" | r#""""#) || members.is_some_and(|members| members.trim().is_empty())
}
