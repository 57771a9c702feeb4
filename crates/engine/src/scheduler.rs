//! Continuous batching: each step is planned, run as one forward pass, and committed.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvloom_model::{Backend, ForwardError, Isa};
use tokio::sync::mpsc::UnboundedSender;

use crate::ahead::{Ahead, Expected};
use crate::config::EngineInfo;
use crate::draft::Drafter;
use crate::plan::Planner;
use crate::queue::Queue;
use crate::request::Event;
use crate::sequence::{Reading, Sequence};
use crate::store::KvStore;

/// An engine's state now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Expected prompts that have yet to be computed. They are neither running nor waiting.
    pub expected: usize,
    pub active_blocks: usize,
    pub cached_blocks: usize,
    /// Prompt tokens that went through the model, those recomputed after a preemption included.
    pub prefill_tokens_computed: u64,
    /// Tokens of expected prompts that went through the model. No other figure counts them.
    pub tokens_computed_ahead: u64,
    /// Prompt tokens of the requests that reached their first token.
    pub prefix_cache_queries: u64,
    /// Those of them that came from the cache.
    pub prefix_cache_hits: u64,
    pub preemptions: u64,
    pub generated_tokens: u64,
    pub guessed_tokens: u64,
    pub right_guesses: u64,
    pub steps: u64,
    pub cache_resets: u64,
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

/// Invariant: no threads, no I/O, and no clock but the one that its drafter is given.
pub struct Scheduler {
    info: EngineInfo,
    isa: Isa,
    store: Arc<KvStore>,
    queue: Queue,
    ahead: Ahead,
    drafter: Option<Drafter>,
    /// That of the last step's plan.
    overtaken: usize,
    outbox: Vec<(UnboundedSender<Event>, Event)>,
    totals: Stats,
}

impl Scheduler {
    pub fn new(info: EngineInfo, isa: Isa, store: Arc<KvStore>) -> Self {
        assert!(info.bytes_for(info.max_model_len) <= info.cache_bytes, "the longest sequence must fit");
        let (queue, ahead, overtaken, outbox, totals) = Default::default();
        Self { info, isa, store, queue, ahead, drafter: None, overtaken, outbox, totals }
    }

    #[must_use]
    pub fn with_drafter(self, drafter: Option<Drafter>) -> Self {
        Self { drafter, ..self }
    }

    /// Adds the sequences of one request. Together they get one request's share of the seats.
    pub fn add(&mut self, sequences: impl IntoIterator<Item = Sequence>) {
        self.ahead.give_way(&self.store);
        self.queue.add(sequences);
    }

    /// Adds a prompt to compute whenever there is no sequence.
    pub fn expect(&mut self, prompt: Expected) {
        self.ahead.add(prompt, &self.store);
    }

    /// Drops the expected prompts and every block that nobody holds. Returns whether the cache is then empty.
    pub fn reset_cache(&mut self) -> bool {
        self.totals.cache_resets += 1;
        self.remove(Sequence::is_cancelled);
        self.ahead.clear(&self.store);
        self.store.trie().reset()
    }

    pub(crate) fn has_sequences(&self) -> bool {
        !self.queue.sequences.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.sequences.is_empty() && self.ahead.len() == 0
    }

    pub fn stats(&self) -> Stats {
        let blocks = self.store.counts();
        let running = self.queue.sequences.iter().filter(|sequence| sequence.is_seated()).count();
        let waiting = self.queue.sequences.len() - running;
        Stats {
            running,
            waiting,
            expected: self.ahead.len(),
            active_blocks: blocks.active,
            cached_blocks: blocks.cached,
            ..self.totals
        }
    }

    /// Runs one forward pass. Its events wait for [`Self::send_events`], so that statistics can be published first.
    ///
    /// False if nothing could run: there is no work, or imports and exports hold the blocks that it needs.
    pub fn step(&mut self, backend: &mut dyn Backend, now: Instant) -> bool {
        if self.queue.sequences.is_empty() && self.ahead.len() > 0 {
            self.totals.tokens_computed_ahead += self.ahead.step(&self.info, &self.store, backend, now) as u64;
            return true;
        }
        self.remove(Sequence::is_cancelled);
        self.queue.sort(now);
        self.drafter.iter_mut().for_each(|drafter| drafter.propose(&mut self.queue.sequences));
        let plan =
            Planner::new(&self.info, &mut self.store.trie(), &mut self.queue.sequences, now).plan(self.overtaken);
        self.overtaken = plan.overtaken;
        self.totals.preemptions += plan.preemptions as u64;
        self.totals.guessed_tokens += plan.guesses as u64;
        if plan.turns.is_empty() {
            return false;
        }
        plan.turns.iter().for_each(|&turn| self.queue.sequences[turn].passed_over_since = now);
        match self.forward(backend, &plan.turns) {
            Ok(readings) => self.commit(backend, &plan.turns, readings),
            Err(error) => self.fail(&plan.turns, &error),
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.learn(&self.queue.sequences, (plan.prefill_tokens == 0).then_some(plan.turns.len() + plan.guesses));
        }
        self.remove(|sequence| sequence.finished);
        true
    }

    pub fn send_events(&mut self) {
        for (sender, event) in self.outbox.drain(..) {
            // A reader that has gone is noticed by the next step.
            let _ = sender.send(event);
        }
    }

    fn remove(&mut self, has_ended: fn(&Sequence) -> bool) {
        for sequence in self.queue.sequences.extract_if(.., |sequence| has_ended(sequence)) {
            sequence.end(&self.store);
        }
    }

    /// Returns each reading with its sequence's index, in order of turn and position.
    fn forward(&self, backend: &mut dyn Backend, turns: &[usize]) -> Result<Vec<(usize, Reading)>, ForwardError> {
        let (sequences, isa) = (&self.queue.sequences, self.isa);
        let chunks = turns.iter().flat_map(|&turn| sequences[turn].chunks().map(move |chunk| (turn, chunk)));
        let (owners, batch): (Vec<_>, Vec<_>) = chunks.unzip();
        let readings = Mutex::new(Vec::new());
        backend.forward(&batch, &|row, logits| {
            let reading = sequences[owners[row.chunk]].read(isa, row.position as usize, logits);
            readings.lock().expect("pushing does not panic").push((row, reading));
        })?;
        let mut readings = readings.into_inner().expect("pushing does not panic");
        readings.sort_unstable_by_key(|(row, _)| (row.chunk, row.position));
        Ok(readings.into_iter().map(|(row, reading)| (owners[row.chunk], reading)).collect())
    }

    fn commit(&mut self, backend: &mut dyn Backend, turns: &[usize], readings: Vec<(usize, Reading)>) {
        let (totals, sequences) = (&mut self.totals, &mut self.queue.sequences);
        totals.steps += 1;
        for &turn in turns {
            totals.prefill_tokens_computed += sequences[turn].settle(&mut self.store.trie()) as u64;
        }
        for (turn, reading) in readings {
            let sequence = &mut sequences[turn];
            let (sender, prompt_len) = (sequence.events.clone(), sequence.prompt_len);
            let guessed = matches!(reading, Reading::Guessed(_));
            sequence.accept(self.isa, reading, |event| {
                totals.count(&event, prompt_len, guessed);
                self.outbox.push((sender.clone(), event));
            });
        }
        turns.iter().for_each(|&turn| sequences[turn].follow_up(backend, &self.store));
    }

    /// Ends the sequences of a failed step, and unpublishes the blocks that it did not fill. Those without a turn may
    /// have matched such blocks, so they start again from the cache.
    fn fail(&mut self, turns: &[usize], error: &ForwardError) {
        tracing::error!("a forward pass failed: {error}");
        for &turn in turns {
            let sequence = &mut self.queue.sequences[turn];
            sequence.finished = true;
            self.outbox.push((sequence.events.clone(), Event::Failed(format!("the forward pass failed: {error}"))));
        }
        self.store.trie().withdraw(self.queue.sequences.iter_mut().flat_map(Sequence::take_tables).collect());
    }
}
