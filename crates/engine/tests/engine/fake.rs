//! A scheduler over a back end that has no model, but checks every use of its blocks.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvloom_engine::{
    Chain, EngineInfo, Event, Export, Exported, Exports, Generation, Import, KvStore, Request, Sampling, Scheduler,
    Sequence,
};
use kvloom_model::{
    Backend, BlockMemory, CacheGroup, Chunk, ForwardError, Isa, LogitsRow, LogitsSink, NotFinite, Place,
};

pub(crate) const VOCAB: usize = 600;

/// A token's "KV" is a hash of its whole context as read from its blocks, so any wrong, stale or missing block changes
/// the logits.
pub(crate) struct Fake {
    info: EngineInfo,
    memory: Memory,
    /// The logits at every position, if they are not to follow from the KV.
    pub(crate) fixed: Option<Vec<f32>>,
    pub(crate) fail_next: bool,
    /// The positions that each chunk of the last step covered.
    pub(crate) last_batch: Vec<std::ops::Range<u32>>,
}

#[derive(Clone)]
struct Memory {
    slots: Arc<Mutex<Vec<u64>>>,
    block_size: usize,
}

impl BlockMemory for Memory {
    fn discard(&self, _: CacheGroup, _: u32) {}

    fn content_bytes(&self, _: CacheGroup) -> usize {
        self.block_size * size_of::<u64>()
    }

    fn read(&self, _: CacheGroup, block: u32, into: &mut [u8]) {
        let slots = &self.slots.lock().unwrap()[block as usize * self.block_size..];
        into.as_chunks_mut().0.iter_mut().zip(slots).for_each(|(into, slot)| *into = slot.to_le_bytes());
    }

    fn write(&self, _: CacheGroup, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        let slots = &mut self.slots.lock().unwrap()[block as usize * self.block_size..];
        from.as_chunks().0.iter().zip(slots).for_each(|(&from, slot)| *slot = u64::from_le_bytes(from));
        Ok(())
    }
}

impl Backend for Fake {
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        let (size, mut slots) = (self.info.block_size, self.memory.slots.lock().unwrap());
        assert!(batch.iter().filter(|chunk| chunk.logit_rows > 0).count() <= self.info.max_num_seqs);
        assert!(batch.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= self.info.max_num_batched_tokens);
        self.last_batch = batch.iter().map(|chunk| chunk.positions[0]..chunk.positions.last().unwrap() + 1).collect();
        let failing = std::mem::take(&mut self.fail_next);
        for (index, chunk) in batch.iter().enumerate() {
            let slot =
                |position: u32| chunk.blocks.full[position as usize / size] as usize * size + position as usize % size;
            for (row, (&token, &position)) in chunk.tokens.iter().zip(chunk.positions).enumerate() {
                let block = chunk.blocks.full[position as usize / size];
                assert!(
                    !batch[..index].iter().any(|earlier| earlier.blocks.full.contains(&block)),
                    "wrote a shared block"
                );
                let mut hasher = DefaultHasher::new();
                (0..position).for_each(|earlier| slots[slot(earlier)].hash(&mut hasher));
                (token, failing).hash(&mut hasher);
                slots[slot(position)] = hasher.finish();
                if let Some(received) = chunk.received.filter(|received| position as usize >= received.context()) {
                    let weight = |token: usize| (slots[slot(token as u32)] ^ hasher.finish()) as u32 % 1000;
                    (0..received.context()).for_each(|token| received.add(token, weight(token)));
                }
                if row + chunk.logit_rows >= chunk.tokens.len() {
                    let mut rng = fastrand::Rng::with_seed(hasher.finish());
                    let mut logits = self.fixed.clone().unwrap_or_else(|| (0..8).map(|_| rng.f32() * 4.0).collect());
                    logits.resize(VOCAB, f32::NEG_INFINITY);
                    sink(LogitsRow { chunk: index, position }, &mut logits);
                }
            }
        }
        if failing { Err(ForwardError("injected".into())) } else { Ok(()) }
    }

    fn memory(&self) -> Arc<dyn BlockMemory> {
        Arc::new(self.memory.clone())
    }

    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize) {
        let (size, mut slots) = (self.info.block_size, self.memory.slots.lock().unwrap());
        let slot = |place: Place<'_>, token: usize| {
            place.blocks.full[(place.position + token) / size] as usize * size + (place.position + token) % size
        };
        let shift = to.position.wrapping_sub(from.position) as u64;
        (0..tokens).for_each(|token| slots[slot(to, token)] = slots[slot(from, token)].wrapping_add(shift));
    }
}

pub(crate) struct Rig {
    pub(crate) info: EngineInfo,
    pub(crate) scheduler: Scheduler,
    pub(crate) store: Arc<KvStore>,
    pub(crate) fake: Fake,
}

impl Rig {
    pub(crate) fn new(block_size: usize, num_blocks: usize, budget: usize, max_num_seqs: usize) -> Self {
        let max_model_len = block_size * num_blocks;
        let info = EngineInfo {
            max_model_len,
            vocab_size: VOCAB,
            start_token: 1,
            block_size,
            num_blocks,
            max_num_batched_tokens: budget,
            max_num_seqs,
            lookup: None,
        };
        let memory = Memory { slots: Arc::new(Mutex::new(vec![0; max_model_len])), block_size };
        let store = KvStore::new(num_blocks, Arc::new(memory.clone()));
        let fake = Fake { info, memory, fixed: None, fail_next: false, last_batch: Vec::new() };
        Self { info, scheduler: Scheduler::new(info, Isa::best(), store.clone()), store, fake }
    }

    /// Computes a prompt and holds its blocks.
    pub(crate) fn export(&mut self, prompt: &[u32]) -> Export {
        let mut generation = self
            .add(Request { exports: Exports { reusable: false, prompt: true }, ..greedy(prompt.iter().copied(), 1) });
        while !self.scheduler.is_idle() {
            self.step();
        }
        let Ok(Exported::Prompt(export)) = generation.take_exports().unwrap().try_recv() else { panic!("no export") };
        export
    }

    pub(crate) fn import(&self, prompt: &[u32]) -> Option<Import> {
        self.store.import(&Arc::new(Chain::new(self.info.block_size, None, prompt.to_vec())))
    }

    pub(crate) fn add(&mut self, request: Request) -> Generation {
        let (sequence, generation) = Sequence::new(request, &self.info, Instant::now()).unwrap();
        self.scheduler.add(sequence);
        generation
    }

    pub(crate) fn step(&mut self) {
        self.scheduler.step(&mut self.fake, Instant::now());
        self.scheduler.send_events();
    }

    pub(crate) fn drain(&mut self) {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                return assert_eq!(self.scheduler.stats().active_blocks, 0);
            }
            self.step();
        }
        panic!("the scheduler is stuck: {:?}", self.scheduler.stats());
    }

    pub(crate) fn serve(&mut self, request: Request) -> Outcome {
        let generation = self.add(request);
        self.drain();
        Outcome::of(generation)
    }
}

pub(crate) fn greedy(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Request {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    Request {
        prompt: prompt.into_iter().collect(),
        max_tokens: Some(max_tokens),
        sampling,
        logprobs: Some(3),
        ..Request::default()
    }
}

/// All the events of a generation.
pub(crate) struct Outcome {
    pub(crate) cached_tokens: usize,
    pub(crate) recomputed_tokens: usize,
    pub(crate) failed: bool,
    /// The events, less what may differ from run to run.
    pub(crate) visible: Vec<Event>,
}

impl Outcome {
    pub(crate) fn of(mut generation: Generation) -> Self {
        let mut outcome = Self { cached_tokens: 0, recomputed_tokens: 0, failed: false, visible: Vec::new() };
        while let Some(mut event) = generation.blocking_next() {
            if let Event::Prefilled { cached_tokens, recomputed_tokens, queued, .. } = &mut event {
                outcome.recomputed_tokens = std::mem::take(recomputed_tokens);
                (outcome.cached_tokens, _) = (std::mem::take(cached_tokens), std::mem::take(queued));
            }
            outcome.failed = matches!(event, Event::Failed(_));
            outcome.visible.extend((!outcome.failed).then_some(event));
        }
        outcome
    }

    pub(crate) fn tokens(&self) -> Vec<u32> {
        self.visible
            .iter()
            .filter_map(|event| if let Event::Token { id, .. } = event { Some(*id) } else { None })
            .collect()
    }
}
