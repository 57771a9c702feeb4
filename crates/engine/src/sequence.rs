//! One request's progress, from its prompt to its last token.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_cache::{BlockTable, Chain};
use kvloom_model::Isa;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::config::EngineInfo;
use crate::request::{Event, Finish, Generation, Logprobs, Request, SubmitError, TokenField};
use crate::sampler::{Sampler, logprobs};
use crate::store::{Export, KvStore};

/// A checked request, ready for a [`crate::Scheduler`].
pub struct Sequence {
    /// The prompt and the output so far.
    pub(crate) chain: Chain,
    pub(crate) table: BlockTable,
    /// How many of the first tokens have KV in `table`. The last token sampled has none yet.
    pub(crate) computed: usize,
    pub(crate) prompt_len: usize,
    /// The most that `computed` has been. Preemption lowers that, and taking back one's own blocks is no cache hit.
    reached: usize,
    cached_tokens: usize,
    /// The chain's length when the output is at its shortest and its longest.
    lengths: Range<usize>,
    stop_tokens: Vec<u32>,
    sampler: Sampler,
    top_logprobs: Option<usize>,
    top_prompt_logprobs: Option<usize>,
    prompt_logprobs: Vec<Logprobs>,
    arrived: Instant,
    queued: Option<Duration>,
    pub(crate) finished: bool,
    pub(crate) events: UnboundedSender<Event>,
    /// Present until the prompt is computed, if its KV is wanted.
    export: Option<oneshot::Sender<Export>>,
}

/// What one row of logits yields.
pub(crate) enum Reading {
    /// The logprobs of the next prompt token.
    Scored(Logprobs),
    Sampled(u32, Option<Logprobs>),
}

impl Sequence {
    pub fn new(request: Request, info: &EngineInfo, now: Instant) -> Result<(Self, Generation), SubmitError> {
        check(&request, info)?;
        let (events, receiver) = unbounded_channel();
        let (export, exported) = request.export.then(oneshot::channel).unzip();
        let prompt_len = request.prompt.len();
        let longest = request.max_tokens.map_or(info.max_model_len, |tokens| prompt_len + tokens);
        let sequence = Self {
            sampler: Sampler::new(&request),
            chain: Chain::new(info.block_size, request.salt.as_deref(), request.prompt),
            table: BlockTable::default(),
            computed: 0,
            prompt_len,
            reached: 0,
            cached_tokens: 0,
            lengths: prompt_len.saturating_add(request.min_tokens)..longest,
            stop_tokens: request.stop_tokens,
            top_logprobs: request.logprobs,
            top_prompt_logprobs: request.prompt_logprobs,
            prompt_logprobs: Vec::new(),
            arrived: now,
            queued: None,
            finished: false,
            events,
            export,
        };
        Ok((sequence, Generation { events: receiver, exported }))
    }

    pub(crate) fn len(&self) -> usize {
        self.chain.tokens().len()
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.events.is_closed()
    }

    /// The first position whose logits are still needed. It must be computed, whatever the cache holds.
    pub(crate) fn first_logits(&self) -> usize {
        let scoring = self.top_prompt_logprobs.is_some() && self.len() == self.prompt_len;
        if scoring { self.prompt_logprobs.len() } else { self.len() - 1 }
    }

    /// Notes that the sequence gets a step now, with KV in its table for at least its first `complete` tokens.
    pub(crate) fn resume(&mut self, complete: usize, now: Instant) {
        self.queued.get_or_insert(now.saturating_duration_since(self.arrived));
        self.cached_tokens += complete.saturating_sub(self.reached);
        self.advance_to(self.computed.max(complete));
    }

    pub(crate) fn advance_to(&mut self, computed: usize) {
        self.computed = computed;
        self.reached = self.reached.max(computed);
    }

    /// Hands over the prompt's KV, if it is wanted and the last step completed it.
    pub(crate) fn export_prompt(&mut self, store: &Arc<KvStore>, block_size: usize) {
        if let Some(export) = self.export.take_if(|_| self.computed >= self.prompt_len) {
            _ = export.send(Export::new(store, &self.table, &self.chain.hashes()[..self.prompt_len / block_size]));
        }
    }

    /// Reads the logits at `position`. Changes nothing, so rows can be read in parallel.
    pub(crate) fn read(&self, isa: Isa, position: usize, logits: &mut [f32]) -> Reading {
        if let Some(&next) = self.chain.tokens().get(position + 1) {
            return Reading::Scored(logprobs(isa, logits, next, self.top_prompt_logprobs.unwrap_or(0)));
        }
        let banned = if self.len() < self.lengths.start { &self.stop_tokens[..] } else { &[] };
        let raw = self.top_logprobs.map(|top| (logits.to_vec(), top));
        let token = self.sampler.choose(isa, logits, banned);
        Reading::Sampled(token, raw.map(|(logits, top)| logprobs(isa, &logits, token, top)))
    }

    /// Takes a reading, which must come in order of position, and passes on the events that follow from it.
    pub(crate) fn accept(&mut self, reading: Reading, mut emit: impl FnMut(Event)) {
        let (id, logprobs) = match reading {
            Reading::Scored(logprobs) => return self.prompt_logprobs.push(logprobs),
            Reading::Sampled(id, logprobs) => (id, logprobs),
        };
        if self.len() == self.prompt_len {
            emit(Event::Prefilled {
                cached_tokens: self.cached_tokens,
                queued: self.queued.unwrap_or_default(),
                prompt_logprobs: std::mem::take(&mut self.prompt_logprobs),
            });
        }
        self.chain.push(id);
        self.sampler.accept(id);
        let finish = if self.stop_tokens.contains(&id) {
            Some(Finish::Stop)
        } else {
            (self.len() >= self.lengths.end).then_some(Finish::Length)
        };
        self.finished = finish.is_some();
        emit(Event::Token { id, logprobs, finish });
    }
}

fn check(request: &Request, info: &EngineInfo) -> Result<(), SubmitError> {
    let EngineInfo { max_model_len, vocab_size, .. } = *info;
    let (prompt_tokens, max_tokens) = (request.prompt.len(), request.max_tokens);
    if prompt_tokens == 0 {
        return Err(SubmitError::EmptyPrompt);
    }
    if prompt_tokens.saturating_add(max_tokens.unwrap_or(1).max(1)) > max_model_len {
        return Err(SubmitError::TooLong { prompt_tokens, max_tokens, max_model_len });
    }
    let prompt = request.prompt.iter().map(|&id| (id, TokenField::Prompt));
    let biased = request.sampling.logit_bias.iter().map(|&(id, _)| (id, TokenField::LogitBias));
    let stops = request.stop_tokens.iter().map(|&id| (id, TokenField::StopTokens));
    match prompt.chain(biased).chain(stops).find(|&(id, _)| id as usize >= vocab_size) {
        Some((id, field)) => Err(SubmitError::UnknownToken { id, vocab_size, field }),
        None => Ok(()),
    }
}
