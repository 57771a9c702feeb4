//! What goes into an engine and what comes out.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;

use crate::constraint::Constraint;
use crate::export::{Exported, Exports};
use crate::images::Images;
use crate::spans::Spans;

/// One sequence to generate.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Requests with different salts share no KV.
    pub salt: Option<String>,
    /// Lower is more urgent.
    pub priority: i64,
    /// `None` is the rest of the context. At least one token is always generated.
    pub max_tokens: Option<usize>,
    /// No stop token is chosen until this many tokens are out.
    pub min_tokens: usize,
    /// Tokens that end the output, the model's own end tokens included.
    pub stop_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// It overrules `min_tokens`.
    pub constraint: Option<Arc<dyn Constraint>>,
    /// Report each output token's logprob, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt. Logits need computing, so such a request reuses no cached KV.
    pub prompt_logprobs: Option<usize>,
    pub spans: Option<Spans>,
    /// None of them overlaps a span.
    pub images: Images,
    /// The KV to keep for [`Generation::take_exports`].
    pub exports: Exports,
}

/// How a token is chosen. The meanings, and the order in which they apply, are vLLM's.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is off.
    pub top_k: usize,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("a prompt of {prompt_tokens} tokens and its output do not fit the context of {max_model_len}")]
    TooLong { prompt_tokens: usize, max_tokens: Option<usize>, max_model_len: usize },
    #[error("token id {id} is outside the vocabulary of {vocab_size}")]
    UnknownToken { id: u32, vocab_size: usize, field: TokenField },
    #[error("spans must be in order, apart, not empty and within the prompt")]
    BadSpans,
    #[error(
        "a span of {span_tokens} tokens and its prompt of {prompt_tokens} do not fit the KV cache of {pool_tokens} together"
    )]
    SpanTooLarge { span_tokens: usize, prompt_tokens: usize, pool_tokens: usize },
    #[error("this model has recurrent layers, whose state cannot be moved to another position")]
    RecurrentSpans,
    #[error("a prompt's logprobs need every token computed, which reusing spans avoids")]
    ScoredSpans,
    #[error("too many requests are waiting")]
    Overloaded,
    #[error("the engine has stopped")]
    Stopped,
}

/// The part of a [`Request`] that a token id came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenField {
    Prompt,
    LogitBias,
    StopTokens,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Comes once, just before the first token.
    Prefilled {
        /// Prompt tokens that were not computed for this request.
        cached_tokens: usize,
        /// Span tokens that were repaired.
        recomputed_tokens: usize,
        /// The wait for its first step.
        queued: Duration,
        /// If asked for: one for each prompt token but the first.
        prompt_logprobs: Vec<Logprobs>,
    },
    Token {
        id: u32,
        logprobs: Option<Logprobs>,
        finish: Option<Finish>,
    },
    /// Ends the generation.
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The token is one of the request's stop tokens.
    Stop,
    Length,
}

/// The model's own log-probabilities at one position, before any bias, penalty or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// Of the token that is there.
    pub logprob: f32,
    /// That token's place; the likeliest has 1.
    pub rank: u32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

/// The events of one request. Dropping it cancels the request, and the engine's next step gives back its blocks.
///
/// The engine never waits for a reader: events queue up, and `max_tokens` bounds how many.
#[must_use]
pub struct Generation {
    pub(crate) events: UnboundedReceiver<Event>,
    pub(crate) exports: Option<UnboundedReceiver<Exported>>,
}

impl Generation {
    /// `None` follows the last event.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_recv(context)
    }

    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Not for async code.
    pub fn blocking_next(&mut self) -> Option<Event> {
        self.events.blocking_recv()
    }

    /// The KV that the request asked to keep, as it is computed. The channel closes when the sequence ends.
    pub fn take_exports(&mut self) -> Option<UnboundedReceiver<Exported>> {
        self.exports.take()
    }

    /// The next event, if one is ready.
    pub fn try_next(&mut self) -> Option<Event> {
        self.events.try_recv().ok()
    }
}
