//! A planned request in the engine's terms, and the engine's refusals in the client's.

use std::ops::Range;

use kvloom_api::{ApiError, KvReuse, ReusePolicy};
use kvloom_engine::{Exports, Images, Prophet, Repair, Request, Sampling, Spans, SubmitError, TokenField};

use crate::State;
use crate::kv::Offer;
use crate::plan::{Plan, PlannedPrompt, prompt_too_long};

pub(crate) fn engine_request(state: &State, plan: &Plan, prompt: &PlannedPrompt, choice: usize) -> Request {
    let options = &plan.request.options;
    let eos_ids = if options.stop.ignore_eos { &[] } else { state.prompts.eos_ids() };
    // A tokenizer's end token that the model cannot produce is not the client's fault.
    let eos_ids = eos_ids.iter().filter(|&&id| (id as usize) < state.engine.info().vocab_size);
    let sampling = &options.sampling;
    Request {
        prompt: prompt.info.token_ids.to_vec(),
        salt: options.cache_salt.clone(),
        priority: options.priority,
        // The engine always samples once; `Choice` drops that token when none was asked for.
        max_tokens: Some(prompt.max_tokens.max(1)),
        min_tokens: options.min_tokens,
        stop_tokens: options.stop.token_ids.iter().chain(eos_ids).copied().collect(),
        sampling: Sampling {
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            min_p: sampling.min_p,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
            repetition_penalty: sampling.repetition_penalty,
            logit_bias: sampling.logit_bias.clone(),
            seed: sampling.seed.map(|seed| seed.wrapping_add(choice as u64)),
        },
        constraint: prompt.constraint.clone(),
        logprobs: options.logprobs,
        prompt_logprobs: options.prompt_logprobs,
        spans: spans(state, &prompt.info.token_ids, &prompt.spans, plan.request.kv_reuse)
            .map(|spans| Spans { imported: Offer::of(&plan.request).is_some(), ..spans }),
        images: Images(prompt.images.iter().map(|planned| planned.image.clone()).collect()),
        exports: Exports::default(),
    }
}

/// `None` if a prompt of these `tokens` is computed as plain text.
pub(crate) fn spans(state: &State, tokens: &[u32], ranges: &[Range<usize>], reuse: KvReuse) -> Option<Spans> {
    let repair = repair(reuse).filter(|_| !ranges.is_empty())?;
    Some(Spans { ranges: ranges.to_vec(), replies: state.prompts.replies_in(tokens), repair, imported: false })
}

/// `None` computes the spans like any other tokens.
fn repair(reuse: KvReuse) -> Option<Repair> {
    let KvReuse { policy, ratio, gap_length, min_tokens, gap_threshold, max_num_spans } = reuse;
    match policy {
        ReusePolicy::Exact => None,
        ReusePolicy::Auto => Some(Repair::Auto { ratio }),
        ReusePolicy::Prophet => {
            Some(Repair::Prophet(Prophet { ratio, min_tokens, gap_threshold, max_runs: max_num_spans }))
        }
        ReusePolicy::SpanAware => Some(Repair::SpanAware { gap_length }),
        ReusePolicy::None => Some(Repair::None),
    }
}

pub(crate) fn refusal(error: SubmitError, prompt_param: &str) -> ApiError {
    match error {
        SubmitError::EmptyPrompt => ApiError::bad_value(prompt_param, "The prompt has no tokens."),
        SubmitError::TooLong { prompt_tokens, max_model_len, .. } => prompt_too_long(prompt_tokens, max_model_len),
        SubmitError::UnknownToken { id, field, .. } => {
            let param = match field {
                TokenField::Prompt => prompt_param,
                TokenField::LogitBias => "logit_bias",
                TokenField::StopTokens => "stop_token_ids",
            };
            ApiError::unknown_token(param, id)
        }
        SubmitError::BadSpans | SubmitError::RecurrentSpans | SubmitError::SpanTooLarge { .. } => {
            ApiError::bad_value(prompt_param, format!("The spans cannot be reused: {error}."))
        }
        SubmitError::ScoredSpans => {
            ApiError::bad_value("kv_reuse", "A prompt with spans has logprobs only under the policy `exact`.")
        }
        SubmitError::Overloaded => ApiError::unavailable("The engine's queue is full. Try again later."),
        SubmitError::Stopped => engine_stopped(),
    }
}

pub(crate) fn engine_stopped() -> ApiError {
    ApiError::unavailable("The engine has stopped.")
}
