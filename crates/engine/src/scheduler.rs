//! Continuous batching, with every shared block computed exactly once.
//!
//! Sequences get budget oldest first. Each is matched against the trie just before its turn, and its blocks are
//! published as soon as they are *scheduled*, so a younger sequence in the same step already reuses them. A sequence
//! that stops part-way through a block has used up the budget, so nobody else can start on that block meanwhile.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvloom_cache::BlockTrie;
use kvloom_model::{Backend, ForwardError, Isa};
use tokio::sync::mpsc::UnboundedSender;

use crate::config::EngineInfo;
use crate::lookup::SPARE_ROWS;
use crate::request::Event;
use crate::sequence::{Reading, Sequence};
use crate::store::KvStore;

/// An engine's state now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub active_blocks: usize,
    pub cached_blocks: usize,
    /// Prompt tokens that went through the model, those recomputed after a preemption included.
    pub prefill_tokens_computed: u64,
    /// Prompt tokens of the requests that reached their first token.
    pub prefix_cache_queries: u64,
    /// Those of them that came from the cache.
    pub prefix_cache_hits: u64,
    pub preemptions: u64,
    pub generated_tokens: u64,
    pub guessed_tokens: u64,
    pub right_guesses: u64,
    pub steps: u64,
}

impl Stats {
    fn count(&mut self, event: &Event, prompt_len: usize, guessed: bool) {
        if let Event::Prefilled { cached_tokens, .. } = *event {
            self.prefix_cache_queries += prompt_len as u64;
            self.prefix_cache_hits += cached_tokens as u64;
        } else if let Event::Token { .. } = event {
            self.generated_tokens += 1;
            self.right_guesses += u64::from(guessed);
        }
    }
}

/// Invariant: no threads, no clock, no I/O.
pub struct Scheduler {
    info: EngineInfo,
    isa: Isa,
    store: Arc<KvStore>,
    /// Sequences that hold blocks, oldest first. All are older than those waiting.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    outbox: Vec<(UnboundedSender<Event>, Event)>,
    totals: Stats,
}

impl Scheduler {
    pub fn new(info: EngineInfo, isa: Isa, store: Arc<KvStore>) -> Self {
        assert!(info.max_model_len <= info.num_blocks * info.block_size, "the longest sequence must fit");
        let (running, waiting, outbox, totals) = Default::default();
        Self { info, isa, store, running, waiting, outbox, totals }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn stats(&self) -> Stats {
        let blocks = self.store.counts();
        let (running, waiting) = (self.running.len(), self.waiting.len());
        Stats { running, waiting, active_blocks: blocks.active, cached_blocks: blocks.cached, ..self.totals }
    }

    /// Runs one forward pass. Its events wait for [`Self::send_events`], so that statistics can be published first.
    ///
    /// False if nothing could run: there is no work, or imports and exports hold the blocks that it needs.
    pub fn step(&mut self, backend: &mut dyn Backend, now: Instant) -> bool {
        self.waiting.retain(|sequence| !sequence.is_cancelled());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_cancelled()) {
            sequence.release(&mut self.store.trie());
        }
        let turns = self.plan(now);
        if turns == 0 {
            return false;
        }
        match self.forward(backend, turns) {
            Ok(readings) => self.commit(backend, turns, readings),
            Err(error) => self.fail(turns, &error),
        }
        true
    }

    pub fn send_events(&mut self) {
        for (sender, event) in self.outbox.drain(..) {
            // A reader that has gone is noticed by the next step.
            let _ = sender.send(event);
        }
    }

    /// Shares out the budget. Returns how many of the first running sequences have a turn.
    fn plan(&mut self, now: Instant) -> usize {
        let (store, mut turns, mut budget) = (self.store.clone(), 0, self.info.max_num_batched_tokens);
        let trie = &mut *store.trie();
        while budget > 0 && self.seat(trie, turns, now) {
            budget -= self.running[turns].schedule(trie, budget);
            turns += 1;
        }
        let mut spare = budget.min(SPARE_ROWS.saturating_sub(self.info.max_num_batched_tokens - budget));
        for sequence in &mut self.running[..turns] {
            let guesses = sequence.guess(trie, spare);
            spare -= guesses;
            self.totals.guessed_tokens += guesses as u64;
        }
        turns
    }

    /// Gives the `turn`th oldest sequence blocks for all its tokens, preempting younger ones if it must. False if
    /// there is no such sequence or it has to wait; nobody overtakes it then, or long prompts could starve.
    fn seat(&mut self, trie: &mut BlockTrie, turn: usize, now: Instant) -> bool {
        while let Some(sequence) = self.running.get_mut(turn) {
            if sequence.reserve(trie, now) {
                return true;
            }
            self.preempt_youngest(trie);
        }
        let has_room = self.running.len() < self.info.max_num_seqs;
        let admit = |sequence: &mut Sequence| has_room && sequence.reserve(trie, now);
        let admitted = self.waiting.pop_front_if(admit);
        self.running.extend(admitted);
        turn < self.running.len()
    }

    /// Nothing is copied: the victim's full blocks stay cached, and it matches whatever survives when it resumes.
    fn preempt_youngest(&mut self, trie: &mut BlockTrie) {
        let mut victim = self.running.pop().expect("the sequence being seated is running");
        victim.release(trie);
        self.waiting.push_front(victim);
        self.totals.preemptions += 1;
    }

    /// Returns each reading with its sequence's turn, in order of turn and position.
    fn forward(&self, backend: &mut dyn Backend, turns: usize) -> Result<Vec<(usize, Reading)>, ForwardError> {
        let chunks = (0..turns).flat_map(|turn| self.running[turn].chunks().map(move |chunk| (turn, chunk)));
        let (owners, batch): (Vec<_>, Vec<_>) = chunks.unzip();
        let readings = Mutex::new(Vec::new());
        backend.forward(&batch, &|row, logits| {
            let reading = self.running[owners[row.chunk]].read(self.isa, row.position as usize, logits);
            readings.lock().expect("pushing does not panic").push((row, reading));
        })?;
        let mut readings = readings.into_inner().expect("pushing does not panic");
        readings.sort_unstable_by_key(|(row, _)| (row.chunk, row.position));
        Ok(readings.into_iter().map(|(row, reading)| (owners[row.chunk], reading)).collect())
    }

    fn commit(&mut self, backend: &mut dyn Backend, turns: usize, readings: Vec<(usize, Reading)>) {
        let totals = &mut self.totals;
        totals.steps += 1;
        for sequence in &mut self.running[..turns] {
            totals.prefill_tokens_computed += sequence.settle(&mut self.store.trie()) as u64;
            sequence.follow_up(backend, &self.store);
        }
        for (turn, reading) in readings {
            let sequence = &mut self.running[turn];
            let (sender, prompt_len) = (sequence.events.clone(), sequence.prompt_len);
            let guessed = matches!(reading, Reading::Guessed(_));
            sequence.accept(self.isa, reading, |event| {
                totals.count(&event, prompt_len, guessed);
                self.outbox.push((sender.clone(), event));
            });
        }
        for mut sequence in self.running.extract_if(.., |sequence| sequence.finished) {
            sequence.finish(&mut self.store.trie());
        }
    }

    /// Ends the sequences of a failed step, and unpublishes the blocks that it did not fill.
    fn fail(&mut self, count: usize, error: &ForwardError) {
        tracing::error!("a forward pass failed: {error}");
        let mut tables = Vec::new();
        for mut sequence in self.running.drain(..count) {
            tables.extend(sequence.take_tables());
            self.outbox.push((sequence.events, Event::Failed(format!("the forward pass failed: {error}"))));
        }
        self.store.trie().withdraw(tables);
    }
}
