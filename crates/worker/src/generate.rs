//! The one generation path: prompt tokens in, text deltas out. It knows no API.

use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::SelectAll;
use kvloom_api::{ApiError, Generated, Options, Output, Usage};
use kvloom_engine::{Request, Sampling, SubmitError, TokenField};

use crate::State;
use crate::choice::{Choice, TextRules};
use crate::plan::{Plan, PlannedPrompt, prompt_too_long};

/// Every choice of one request. Dropping it stops them all.
pub(crate) struct Job {
    choices: SelectAll<Choice>,
    /// The latest of each choice.
    usages: Vec<Usage>,
    n: usize,
}

impl Job {
    pub(crate) fn start(state: &State, plan: Plan, arrived: Instant) -> Result<Job, ApiError> {
        let Plan { prompts, request } = plan;
        let options = &request.options;
        let n = options.n;
        let slots = || prompts.iter().flat_map(|prompt| (0..n).map(move |choice| (prompt, choice)));
        let requests = slots().map(|(prompt, choice)| engine_request(state, options, prompt, choice)).collect();
        let generations = state.engine.submit(requests).map_err(|error| refusal(error, request.prompt_param))?;
        let rules = Arc::new(TextRules::new(state.prompts.clone(), options));
        let choices = slots().zip(generations).enumerate().map(|(index, ((prompt, _), generation))| {
            let timeline = state.metrics.track(arrived, prompt.info.token_ids.len(), prompt.max_tokens, n);
            Choice::new(index, prompt, generation, rules.clone(), timeline)
        });
        Ok(Job { choices: choices.collect(), usages: vec![Usage::default(); prompts.len() * n], n })
    }

    /// The next token of any choice, or `None` once all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<Output>, ApiError> {
        let output = self.choices.next().await.transpose()?;
        Ok(output.inspect(|output| self.usages[output.index] = output.usage))
    }

    /// Runs to the end.
    pub(crate) async fn collect(mut self) -> Result<Generated, ApiError> {
        let mut choices: Vec<Output> = self.usages.iter().map(|_| Output::default()).collect();
        while let Some(output) = self.next().await? {
            choices[output.index].append(output);
        }
        Ok(Generated { choices, usage: self.usage(), kv_transfer_params: None })
    }

    /// A prompt counts once, as its first choice saw it: the others reuse its blocks, which is no cache hit.
    pub(crate) fn usage(&self) -> Usage {
        let firsts = || self.usages.iter().step_by(self.n);
        Usage {
            prompt_tokens: firsts().map(|usage| usage.prompt_tokens).sum(),
            cached_tokens: firsts().map(|usage| usage.cached_tokens).sum(),
            completion_tokens: self.usages.iter().map(|usage| usage.completion_tokens).sum(),
        }
    }
}

fn engine_request(state: &State, options: &Options, prompt: &PlannedPrompt, choice: usize) -> Request {
    let eos_ids = if options.stop.ignore_eos { &[] } else { state.prompts.eos_ids() };
    // A tokenizer's end token that the model cannot produce is not the client's fault.
    let eos_ids = eos_ids.iter().filter(|&&id| (id as usize) < state.engine.info().vocab_size);
    let sampling = &options.sampling;
    Request {
        prompt: prompt.info.token_ids.to_vec(),
        salt: options.cache_salt.clone(),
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
        logprobs: options.logprobs,
        prompt_logprobs: options.prompt_logprobs,
    }
}

fn refusal(error: SubmitError, prompt_param: &str) -> ApiError {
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
        SubmitError::Overloaded => ApiError::unavailable("The engine's queue is full. Try again later."),
        SubmitError::Stopped => engine_stopped(),
    }
}

pub(crate) fn engine_stopped() -> ApiError {
    ApiError::unavailable("The engine has stopped.")
}
