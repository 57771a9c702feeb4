//! One request's progress, from its prompt to its last token.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_cache::{BlockHash, BlockTable, BlockTrie, Demand};
use kvloom_model::{Backend, Chunk, Isa};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::checkpoints::Checkpoints;
use crate::config::EngineInfo;
use crate::exporter::Exporter;
use crate::images::Images;
use crate::lookup::Guesser;
use crate::rank::Rank;
use crate::request::{Event, Finish, Generation, Logprobs, Request, SubmitError, TokenField};
use crate::sampler::{Sampler, logprobs};
use crate::spans::Fusion;
use crate::store::KvStore;
use crate::strand::Strand;

/// A checked request, ready for a [`crate::Scheduler`].
pub struct Sequence {
    /// The prompt and the output so far. The last token sampled has no KV yet.
    own: Strand,
    /// Present if the prompt has spans.
    fusion: Option<Fusion>,
    images: Images,
    pub(crate) prompt_len: usize,
    /// The same for all the sequences of one request.
    pub(crate) request: u64,
    pub(crate) rank: Rank,
    /// The request's own, which ageing does not change.
    pub(crate) requested_priority: i64,
    /// When it last had a turn, or none was more urgent.
    pub(crate) passed_over_since: Instant,
    /// The furthest that `own` has got. Preemption takes it back, and finding one's own blocks again is no cache hit.
    reached: usize,
    /// The tokens of the cached prefix.
    cached_tokens: usize,
    /// The chain's length when the output is at its shortest and its longest.
    lengths: Range<usize>,
    stop_tokens: Vec<u32>,
    sampler: Sampler,
    guesser: Option<Guesser>,
    pub(crate) salt: Option<String>,
    /// What a draft model expects to come next.
    pub(crate) proposals: Vec<u32>,
    /// Those of the current step that have yet to be checked.
    guesses: VecDeque<u32>,
    top_logprobs: Option<usize>,
    top_prompt_logprobs: Option<usize>,
    prompt_logprobs: Vec<Logprobs>,
    arrived: Instant,
    queued: Option<Duration>,
    pub(crate) finished: bool,
    pub(crate) events: UnboundedSender<Event>,
    exporter: Option<Exporter>,
}

/// What one row of logits yields.
pub(crate) enum Reading {
    /// The logprobs of the next prompt token.
    Scored(Logprobs),
    Sampled(u32, Option<Logprobs>),
    /// The logits after a guess. They count, and can be sampled, only once it has proved right.
    Guessed(Vec<f32>),
    /// The constraint has failed.
    Stuck(String),
}

impl Sequence {
    pub fn new(request: Request, info: &EngineInfo, now: Instant) -> Result<(Self, Generation), SubmitError> {
        check(&request, info)?;
        let (events, receiver) = unbounded_channel();
        let (exporter, exports) = Exporter::new(&request, info).unzip();
        let prompt_len = request.prompt.len();
        let longest = request.max_tokens.map_or(info.max_model_len, |tokens| prompt_len + tokens);
        let sequence = Self {
            sampler: Sampler::new(&request),
            guesser: info.lookup.map(Guesser::new),
            salt: request.salt.clone(),
            proposals: Vec::new(),
            guesses: VecDeque::new(),
            own: Strand::new(request.chain(info), Checkpoints::new(&info.cache, prompt_len)),
            fusion: Fusion::new(&request, info),
            prompt_len,
            request: 0,
            rank: Rank::new(request.priority),
            requested_priority: request.priority,
            passed_over_since: now,
            reached: 0,
            cached_tokens: 0,
            lengths: prompt_len.saturating_add(request.min_tokens)..longest,
            images: request.images,
            stop_tokens: request.stop_tokens,
            top_logprobs: request.logprobs,
            top_prompt_logprobs: request.prompt_logprobs,
            prompt_logprobs: Vec::new(),
            arrived: now,
            queued: None,
            finished: false,
            events,
            exporter,
        };
        Ok((sequence, Generation { events: receiver, exports }))
    }

    fn len(&self) -> usize {
        self.own.len()
    }

    /// The prompt and the output so far.
    pub(crate) fn tokens(&self) -> &[u32] {
        self.own.chain.tokens()
    }

    /// The most that it may yet generate.
    pub(crate) fn tokens_left(&self) -> usize {
        self.lengths.end - self.len()
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.events.is_closed()
    }

    /// The first position whose logits are still needed. It must be computed, whatever the cache holds.
    fn first_logits(&self) -> usize {
        let scoring = self.top_prompt_logprobs.is_some() && self.len() == self.prompt_len;
        if scoring { self.prompt_logprobs.len() } else { self.len() - 1 }
    }

    /// Whether it holds blocks.
    pub(crate) fn is_seated(&self) -> bool {
        !self.own.table.full().is_empty()
    }

    /// Whether all that it has to compute is the token that it last generated.
    pub(crate) fn is_decoding(&self) -> bool {
        self.len() > self.prompt_len && self.own.computed + 1 == self.len()
    }

    /// The tokens that it has blocks for. While it is at work on spans, those of a reply so far must leave room for them.
    fn reach(&self) -> usize {
        if self.current_turn().is_some() { self.prompt_len } else { self.len() }
    }

    fn current_turn(&self) -> Option<Range<usize>> {
        self.fusion.as_ref()?.current()
    }

    /// How many of its first tokens may come from the cache.
    fn reusable(&self) -> usize {
        let limits = [self.exporter.as_ref().map(Exporter::reusable), self.current_turn().map(|turn| turn.start)];
        limits.into_iter().flatten().fold(self.first_logits(), usize::min)
    }

    /// The strand that its next turn starts with.
    pub(crate) fn strand(&self) -> &Strand {
        self.fusion.as_ref().and_then(|fusion| fusion.strands().next()).unwrap_or(&self.own)
    }

    /// The blocks that that strand could take from a cache, and the position from which it would now compute.
    pub(crate) fn next_work(&self, trie: &BlockTrie) -> (&[BlockHash], usize) {
        let strand = self.strand();
        let reusable = if std::ptr::eq(strand, &self.own) { self.reusable() } else { usize::MAX };
        (strand.chain.within(reusable), strand.resumable(trie, reusable, strand.chain.is_whole()).max(strand.computed))
    }

    /// About how many tokens it has to compute before its next one comes.
    pub(crate) fn remaining(&self, trie: &BlockTrie) -> usize {
        let start = self.own.resumable(trie, self.reusable(), false).max(self.own.computed);
        (self.len() - start).saturating_sub(self.fusion.as_ref().map_or(0, |fusion| fusion.cached_from(trie, start)))
    }

    /// The blocks after which this prompt leaves that of `other`, if neither has got there yet.
    pub(crate) fn fork_from(&self, other: &Self) -> Option<usize> {
        let blocks = other.own.common_blocks(self.own.chain.within(self.reusable()));
        (blocks * self.own.chain.block_size() > self.own.computed.max(other.own.computed)).then_some(blocks)
    }

    pub(crate) fn add_fork(&mut self, blocks: usize) {
        self.own.checkpoints.iter_mut().for_each(|checkpoints| checkpoints.add_fork(blocks));
    }

    /// Matches the sequence against the trie and finds the blocks that its next step needs. If that fails and it held
    /// none before, it holds none after.
    pub(crate) fn reserve(&mut self, trie: &mut BlockTrie, info: &EngineInfo, now: Instant) -> bool {
        let (fresh, mut reusable) = (!self.is_seated(), self.reusable());
        let whole = self.exporter.as_ref().is_some_and(Exporter::needs_whole);
        if let Some(fusion) = self.fusion.as_mut().filter(|_| self.own.computed < self.prompt_len) {
            reusable = self.own.resumable(trie, reusable, whole);
            let position = reusable.max(self.own.computed);
            fusion.begin(trie, &mut self.own, position);
        }
        // Spans are copied to all of a turn's blocks before any step passes them.
        let step = info.max_num_batched_tokens + if self.current_turn().is_some() { self.prompt_len } else { 0 };
        let complete = self.own.reserve(trie, reusable, Demand { step, whole, ..Demand::up_to(self.reach()) });
        let gathering = self.fusion.as_mut().filter(|fusion| fusion.is_gathering());
        let can_gather = |fusion: &mut Fusion| (!fresh || fusion.has_room(trie)) && fusion.reserve(trie, 0);
        let Some(complete) = complete.filter(|_| gathering.is_none_or(can_gather)) else {
            if fresh {
                self.take_tables().iter_mut().for_each(|table| trie.release(table));
            }
            return false;
        };
        if self.queued.is_none() && self.own.checkpoints.is_some() {
            trie.note_request(self.own.chain.within(reusable));
        }
        self.queued.get_or_insert(now.saturating_duration_since(self.arrived));
        self.cached_tokens += complete.saturating_sub(self.reached);
        self.reached = self.reached.max(complete);
        true
    }

    /// Takes up to `budget` tokens of the current step. Returns how many.
    pub(crate) fn schedule(&mut self, trie: &mut BlockTrie, budget: usize) -> usize {
        let reach = self.fusion.as_ref().and_then(Fusion::pass_end).unwrap_or(self.reach());
        match &mut self.fusion {
            Some(fusion) if fusion.is_gathering() => fusion.schedule(trie, budget),
            fusion => {
                let runs = |&position: &usize| fusion.as_ref().is_none_or(|fusion| fusion.runs(position));
                self.own.schedule(trie, (self.own.computed..reach).filter(runs).take(budget))
            }
        }
    }

    /// Adds up to `most` guesses to the current step, in which the sequence is decoding. Returns how many.
    pub(crate) fn guess(&mut self, trie: &mut BlockTrie, most: usize) -> usize {
        let most = most.min(self.tokens_left() - 1);
        let guesses = match &mut self.guesser {
            Some(guesser) => guesser.guess(self.own.chain.tokens(), most),
            None => self.proposals.drain(..).take(most).collect(),
        };
        let scheduled = !guesses.is_empty() && self.own.schedule_guesses(trie, &guesses);
        self.guesses = if scheduled { guesses.into() } else { VecDeque::new() };
        self.guesses.len()
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        let received = self.fusion.as_ref().and_then(Fusion::received);
        let own = self.own.chunk(if received.is_some() { usize::MAX } else { self.first_logits() });
        let spans = self.fusion.iter().flat_map(Fusion::strands).filter_map(|strand| strand.chunk(usize::MAX));
        let depths = self.fusion.as_ref().map_or(&[][..], Fusion::depths);
        spans.chain(own.map(|chunk| Chunk { received, depths, overrides: self.images.overrides(), ..chunk }))
    }

    /// The current step succeeded. Returns the prompt tokens that it computed.
    pub(crate) fn settle(&mut self, trie: &mut BlockTrie) -> usize {
        let computed = self.own.scheduled_in(0..self.prompt_len) + self.fusion.as_ref().map_or(0, Fusion::scheduled);
        self.fusion.iter_mut().for_each(|fusion| fusion.note_step(&self.own));
        self.strands_mut().for_each(|strand| strand.settle(trie));
        self.reached = self.reached.max(self.own.computed);
        computed
    }

    /// After a step's last reading: makes checkpoints, copies spans in, chooses a repair, hands over KV.
    pub(crate) fn follow_up(&mut self, backend: &mut dyn Backend, store: &Arc<KvStore>) {
        self.own.advance(&mut store.trie());
        if let Some(fusion) = &mut self.fusion {
            while let Some(mut span) = fusion.place_next(backend, &self.own) {
                self.exporter.iter().for_each(|exporter| exporter.span(store, &span));
                store.trie().release(&mut span.table);
            }
            fusion.end_pass(&mut self.own);
        }
        if let Some(exporter) = self.exporter.as_mut().filter(|_| self.own.computed >= self.prompt_len) {
            exporter.prompt(store, &self.own, self.prompt_len);
        }
    }

    fn strands_mut(&mut self) -> impl Iterator<Item = &mut Strand> {
        self.fusion.iter_mut().flat_map(Fusion::strands_mut).chain([&mut self.own])
    }

    /// Gives up all blocks. Only what is cached by then spares the sequence from starting over.
    pub(crate) fn take_tables(&mut self) -> Vec<BlockTable> {
        let tables = self.strands_mut().map(Strand::take_table).collect();
        self.fusion.iter_mut().for_each(Fusion::abandon);
        tables
    }

    /// Gives up its seat, and leaves in the cache what it takes to go on from here.
    pub(crate) fn release(&mut self, trie: &mut BlockTrie) {
        self.own.checkpoint_end(trie);
        self.take_tables().iter_mut().for_each(|table| trie.release(table));
    }

    /// Ends it: hands over the KV that it has computed since its prompt, and gives up its seat.
    pub(crate) fn end(mut self, store: &Arc<KvStore>) {
        if let Some(exporter) = self.exporter.take() {
            self.own.checkpoint_end(&mut store.trie());
            exporter.end(store, &self.own);
        }
        self.release(&mut store.trie());
    }

    /// Reads the logits at `position`. Changes nothing, so rows can be read in parallel.
    pub(crate) fn read(&self, isa: Isa, position: usize, logits: &mut [f32]) -> Reading {
        if let Some(&next) = self.own.chain.tokens().get(position + 1) {
            return Reading::Scored(logprobs(isa, logits, next, self.top_prompt_logprobs.unwrap_or(0)));
        }
        if position < self.len() { self.sample(isa, logits) } else { Reading::Guessed(logits.to_vec()) }
    }

    fn sample(&self, isa: Isa, logits: &mut [f32]) -> Reading {
        let banned = if self.len() < self.lengths.start { &self.stop_tokens[..] } else { &[] };
        let raw = self.top_logprobs.map(|top| (logits.to_vec(), top));
        self.sampler.choose(isa, logits, banned).map_or_else(Reading::Stuck, |token| {
            Reading::Sampled(token, raw.map(|(logits, top)| logprobs(isa, &logits, token, top)))
        })
    }

    /// Takes a reading, which must come in order of position, and passes on the events that follow from it.
    pub(crate) fn accept(&mut self, isa: Isa, reading: Reading, mut emit: impl FnMut(Event)) {
        let (id, logprobs) = match reading {
            Reading::Scored(logprobs) => return self.prompt_logprobs.push(logprobs),
            Reading::Sampled(id, logprobs) => (id, logprobs),
            Reading::Stuck(reason) => {
                self.finished = true;
                return emit(Event::Failed(format!("the grammar cannot go on: {reason}")));
            }
            Reading::Guessed(mut logits) => {
                if self.guesses.pop_front().as_ref() != self.own.chain.tokens().last() || self.finished {
                    return self.guesses.clear();
                }
                self.own.computed += 1;
                return self.accept(isa, self.sample(isa, &mut logits), emit);
            }
        };
        if self.len() == self.prompt_len {
            let (cached_tokens, recomputed_tokens) =
                self.fusion.as_ref().map_or((self.cached_tokens, 0), Fusion::usage);
            emit(Event::Prefilled {
                cached_tokens,
                recomputed_tokens,
                queued: self.queued.unwrap_or_default(),
                prompt_logprobs: std::mem::take(&mut self.prompt_logprobs),
            });
        }
        self.own.chain.push(id);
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

pub(crate) fn check(request: &Request, info: &EngineInfo) -> Result<(), SubmitError> {
    let EngineInfo { max_model_len, vocab_size, .. } = *info;
    let (prompt_tokens, max_tokens) = (request.prompt.len(), request.max_tokens);
    if prompt_tokens == 0 {
        return Err(SubmitError::EmptyPrompt);
    }
    if prompt_tokens.saturating_add(max_tokens.unwrap_or(1).max(1)) > max_model_len {
        return Err(SubmitError::TooLong { prompt_tokens, max_tokens, max_model_len });
    }
    if let Some(spans) = &request.spans {
        spans.check(prompt_tokens, info)?;
        if request.prompt_logprobs.is_some() {
            return Err(SubmitError::ScoredSpans);
        }
    }
    let prompt = request.prompt.iter().map(|&id| (id, TokenField::Prompt));
    let biased = request.sampling.logit_bias.iter().map(|&(id, _)| (id, TokenField::LogitBias));
    let stops = request.stop_tokens.iter().map(|&id| (id, TokenField::StopTokens));
    match prompt.chain(biased).chain(stops).find(|&(id, _)| id as usize >= vocab_size) {
        Some((id, field)) => Err(SubmitError::UnknownToken { id, vocab_size, field }),
        None => Ok(()),
    }
}
