//! The one generation path: prompt tokens in, text deltas out. It knows no API.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use kvloom_api::{ApiError, Finish, Generated, Options, Output, Usage};
use kvloom_engine::{Request, Sampling, SubmitError, TokenField};
use serde_json::{Map, Value};

use crate::State;
use crate::choice::{Choice, TextRules};
use crate::kv::{Keeper, Keeping, Offer};
use crate::plan::{Plan, PlannedPrompt, prompt_too_long};

/// When and where a request came in.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) time: Instant,
    pub(crate) reached_at: Option<IpAddr>,
}

/// Every choice of one request. Dropping it stops them all.
pub(crate) struct Job {
    outputs: BoxStream<'static, Result<Output, ApiError>>,
    /// The latest of each choice.
    usages: Vec<Usage>,
    n: usize,
    /// In the decode leg of a split request, what its prefill leg found cached.
    most_cached: usize,
    keeper: Option<Keeper>,
    kv_transfer_params: Option<Map<String, Value>>,
}

impl Job {
    pub(crate) fn start(state: &Arc<State>, plan: Plan, arrival: Arrival) -> Result<Job, ApiError> {
        let (options, keeping) = (&plan.request.options, Keeping::of(state, &plan));
        let requests = plan.slots().map(|slot| Request {
            export: slot.choice == 0 && keeping.covers(slot.prompt_index),
            ..engine_request(state, options, slot.prompt, slot.choice)
        });
        let generations = state.engine.submit(requests.collect());
        let generations = generations.map_err(|error| refusal(error, plan.request.prompt_param))?;
        let rules = Arc::new(TextRules::new(state.prompts.clone(), options));
        let (mut choices, mut exports) = (SelectAll::new(), Vec::new());
        for (slot, mut generation) in plan.slots().zip(generations) {
            let tokens = slot.prompt.info.token_ids.len();
            exports.extend(generation.take_export().map(|export| (export, tokens)));
            let timeline = state.metrics.track(arrival.time, tokens, slot.prompt.max_tokens, options.n);
            choices.push(Choice::new(slot.index, slot.prompt, generation, rules.clone(), timeline));
        }
        Ok(Job {
            keeper: Keeper::start(state, keeping, exports, arrival.reached_at),
            ..Job::new(&plan, choices.boxed())
        })
    }

    /// Ends each choice at once, because too little of the request is cached.
    pub(crate) fn declined(plan: Plan) -> Job {
        let outputs = plan.slots().map(|slot| Output {
            index: slot.index,
            prompt: Some(slot.prompt.info.clone()),
            finish: Some(Finish::CacheThreshold),
            usage: Usage { prompt_tokens: slot.prompt.info.token_ids.len(), ..Usage::default() },
            ..Output::default()
        });
        Job::new(&plan, stream::iter(outputs.map(Ok).collect::<Vec<_>>()).boxed())
    }

    fn new(plan: &Plan, outputs: BoxStream<'static, Result<Output, ApiError>>) -> Job {
        let n = plan.request.options.n;
        let most_cached = Offer::of(&plan.request).and_then(|offer| offer.remote_prefill_cached_tokens);
        Job {
            outputs,
            usages: vec![Usage::default(); plan.prompts.len() * n],
            n,
            most_cached: most_cached.unwrap_or(usize::MAX),
            keeper: None,
            kv_transfer_params: None,
        }
    }

    /// The next token of any choice, or `None` once all have finished.
    pub(crate) async fn next(&mut self) -> Result<Option<Output>, ApiError> {
        let Some(mut output) = self.outputs.next().await.transpose()? else {
            if let Some(keeper) = self.keeper.take() {
                self.kv_transfer_params = keeper.finish(self.usage().cached_tokens).await;
            }
            return Ok(None);
        };
        output.usage.cached_tokens = output.usage.cached_tokens.min(self.most_cached);
        self.usages[output.index] = output.usage;
        Ok(Some(output))
    }

    /// Runs to the end.
    pub(crate) async fn collect(mut self) -> Result<Generated, ApiError> {
        let mut choices: Vec<Output> = self.usages.iter().map(|_| Output::default()).collect();
        while let Some(output) = self.next().await? {
            choices[output.index].append(output);
        }
        Ok(Generated { choices, usage: self.usage(), kv_transfer_params: self.kv_transfer_params })
    }

    /// A prompt counts once, as its first choice saw it: the others reuse its blocks, which is no cache hit.
    pub(crate) fn usage(&self) -> Usage {
        let firsts = || self.usages.iter().step_by(self.n);
        Usage {
            prompt_tokens: firsts().map(|usage| usage.prompt_tokens).sum(),
            cached_tokens: firsts().map(|usage| usage.cached_tokens).sum::<usize>().min(self.most_cached),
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
        export: false,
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
