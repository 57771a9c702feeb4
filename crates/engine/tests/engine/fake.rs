//! A scheduler over a back end that has no model, but checks every use of its blocks.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use kvloom_engine::{
    Chain, EngineInfo, Event, Export, Exported, Exports, Generation, Import, KvStore, Request, Sampling, Scheduler,
    Sequence,
};
use kvloom_model::CacheGroup::{self, Full, Recurrent, Sliding};
use kvloom_model::{
    Backend, BlockMemory, Blocks, CacheShape, Chunk, ForwardError, Isa, LogitsRow, LogitsSink, NotFinite, PerGroup,
    Place,
};

pub(crate) const VOCAB: usize = 600;

/// The kinds of layer in a model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layers {
    pub(crate) full: bool,
    /// 0 if none slides.
    pub(crate) window: usize,
    /// The size of the recurrent state, as a number of tokens' KV. 0 if there is none.
    pub(crate) state_tokens: usize,
}

impl Layers {
    pub(crate) const DENSE: Self = Self { full: true, window: 0, state_tokens: 0 };

    pub(crate) fn shape(self, block_size: usize) -> CacheShape {
        let bytes = [block_size, if self.window > 0 { block_size } else { 0 }, self.state_tokens];
        CacheShape { block_size, block_bytes: PerGroup(bytes), window: self.window }
    }
}

/// A token's "KV" and the state after it are a hash of its context as read from its blocks, so any wrong, stale or
/// missing block changes the logits.
pub(crate) struct Fake {
    info: EngineInfo,
    memory: Memory,
    /// The logits at every position, if they are not to follow from the KV.
    pub(crate) fixed: Option<Vec<f32>>,
    pub(crate) fail_next: bool,
    /// The positions that each chunk of the last step covered.
    pub(crate) last_batch: Vec<std::ops::Range<u32>>,
}

type Storage = HashMap<(CacheGroup, u32), Vec<u64>>;

#[derive(Clone)]
struct Memory {
    /// The blocks that have been written and not discarded.
    blocks: Arc<Mutex<Storage>>,
    layers: Layers,
    info: EngineInfo,
}

impl Memory {
    fn words(&self, group: CacheGroup) -> usize {
        match group {
            Full => self.info.block_size * usize::from(self.layers.full),
            Sliding => self.info.block_size * usize::from(self.layers.window > 0),
            Recurrent => usize::from(self.layers.state_tokens > 0),
        }
    }

    fn groups(&self) -> impl Iterator<Item = CacheGroup> {
        [Full, Sliding].into_iter().filter(|&group| self.words(group) > 0)
    }

    /// A token's block, and its place there.
    fn slot(&self, group: CacheGroup, blocks: Blocks<'_>, position: usize) -> ((CacheGroup, u32), usize) {
        let table = if group == Full { blocks.full } else { blocks.sliding };
        ((group, table[position / self.info.block_size]), position % self.info.block_size)
    }

    fn get(&self, storage: &Storage, group: CacheGroup, blocks: Blocks<'_>, position: usize) -> u64 {
        let (block, offset) = self.slot(group, blocks, position);
        storage[&block][offset]
    }

    fn set(&self, storage: &mut Storage, (block, offset): ((CacheGroup, u32), usize), value: u64) {
        assert!((block.1 as usize) < self.info.cache.blocks_in(block.0, self.info.cache_bytes), "no such block");
        storage.entry(block).or_insert_with(|| vec![0; self.words(block.0)])[offset] = value;
    }
}

impl BlockMemory for Memory {
    fn content_bytes(&self, group: CacheGroup) -> usize {
        self.words(group) * size_of::<u64>()
    }

    fn read(&self, group: CacheGroup, block: u32, into: &mut [u8]) {
        let words = &self.blocks.lock().unwrap()[&(group, block)];
        into.as_chunks_mut().0.iter_mut().zip(words).for_each(|(into, word)| *into = word.to_le_bytes());
    }

    fn write(&self, group: CacheGroup, block: u32, from: &[u8]) -> Result<(), NotFinite> {
        let words = from.as_chunks().0.iter().map(|&from| u64::from_le_bytes(from)).collect();
        self.blocks.lock().unwrap().insert((group, block), words);
        Ok(())
    }

    fn discard(&self, group: CacheGroup, block: u32) {
        self.blocks.lock().unwrap().remove(&(group, block));
    }
}

impl Backend for Fake {
    fn forward(&mut self, batch: &[Chunk<'_>], sink: &LogitsSink<'_>) -> Result<(), ForwardError> {
        let (memory, mut storage) = (&self.memory, self.memory.blocks.lock().unwrap());
        assert!(batch.iter().filter(|chunk| chunk.logit_rows > 0).count() <= self.info.max_num_seqs);
        assert!(batch.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= self.info.max_num_batched_tokens);
        self.last_batch = batch.iter().map(|chunk| chunk.positions[0]..chunk.positions.last().unwrap() + 1).collect();
        let failing = std::mem::take(&mut self.fail_next);
        for (index, chunk) in batch.iter().enumerate() {
            let mut state = self.first_state(&storage, batch, index);
            for (row, (&token, &position)) in chunk.tokens.iter().zip(chunk.positions).enumerate() {
                let at = position as usize;
                let block = chunk.blocks.full[at / self.info.block_size];
                assert!(
                    !batch[..index].iter().any(|earlier| earlier.blocks.full.contains(&block)),
                    "wrote a shared block"
                );
                let mut hasher = DefaultHasher::new();
                for group in memory.groups() {
                    let first = if group == Full { 0 } else { (at + 1).saturating_sub(memory.layers.window) };
                    // Long prompts are sampled, at least once in every block.
                    let stride = if at > 200 { self.info.block_size } else { 1 };
                    (first..at)
                        .rev()
                        .step_by(stride)
                        .for_each(|earlier| memory.get(&storage, group, chunk.blocks, earlier).hash(&mut hasher));
                }
                (token, failing, state, chunk.depths.get(at).filter(|&&depth| depth < u16::MAX)).hash(&mut hasher);
                let value = hasher.finish();
                memory.groups().for_each(|group| memory.set(&mut storage, memory.slot(group, chunk.blocks, at), value));
                state = state.map(|_| value);
                for snapshot in chunk.recurrence.snapshots.iter().filter(|snapshot| snapshot.tokens == at + 1) {
                    memory.set(&mut storage, ((Recurrent, snapshot.block), 0), value);
                }
                if let Some(received) = chunk.received.filter(|received| at >= received.context()) {
                    let first = |group| if group == Full { 0 } else { (at + 1).saturating_sub(memory.layers.window) };
                    let in_view = |group| (first(group)..received.context()).map(move |token| (group, token));
                    for (group, token) in memory.groups().flat_map(in_view) {
                        let mixed = memory.get(&storage, group, chunk.blocks, token) ^ value;
                        (0..4)
                            .for_each(|layer| received.layer(layer).add(token, (mixed >> (10 * layer)) as u32 % 1000));
                    }
                }
                if row + chunk.logit_rows >= chunk.tokens.len() {
                    let mut rng = fastrand::Rng::with_seed(value);
                    let mut logits = self.fixed.clone().unwrap_or_else(|| (0..8).map(|_| rng.f32() * 4.0).collect());
                    logits.resize(VOCAB, f32::NEG_INFINITY);
                    sink(LogitsRow { chunk: index, position }, &mut logits);
                }
            }
        }
        let resident: usize = storage.keys().map(|&(group, _)| self.info.cache.block_bytes[group]).sum();
        assert!(resident <= self.info.cache_bytes, "the groups together take more than the cache's memory");
        if failing { Err(ForwardError("injected".into())) } else { Ok(()) }
    }

    fn memory(&self) -> Arc<dyn BlockMemory> {
        Arc::new(self.memory.clone())
    }

    fn relocate(&mut self, from: Place<'_>, to: Place<'_>, tokens: usize) {
        let (memory, mut storage) = (&self.memory, self.memory.blocks.lock().unwrap());
        let shift = to.position.wrapping_sub(from.position) as u64;
        for (group, token) in memory.groups().flat_map(|group| (0..tokens).map(move |token| (group, token))) {
            let value = memory.get(&storage, group, from.blocks, from.position + token).wrapping_add(shift);
            memory.set(&mut storage, memory.slot(group, to.blocks, to.position + token), value);
        }
    }
}

impl Fake {
    /// The state before a chunk, if the model has one, once what [`kvloom_model::Recurrence`] promises is checked.
    fn first_state(&self, storage: &Storage, batch: &[Chunk<'_>], index: usize) -> Option<u64> {
        let Chunk { recurrence, positions, .. } = batch[index];
        if self.memory.words(Recurrent) == 0 {
            return None;
        }
        let (last, earlier) = recurrence.snapshots.split_last().unwrap();
        assert_eq!(
            (last.tokens, recurrence.from.is_some()),
            (positions[0] as usize + positions.len(), positions[0] > 0)
        );
        assert!(earlier.iter().all(|snapshot| snapshot.block != last.block && Some(snapshot.block) != recurrence.from));
        let used: Vec<_> = recurrence.snapshots.iter().map(|snapshot| snapshot.block).chain(recurrence.from).collect();
        let mut others = batch
            .iter()
            .enumerate()
            .filter(|&(other, _)| other != index)
            .flat_map(|(_, other)| other.recurrence.snapshots);
        assert!(!others.any(|snapshot| used.contains(&snapshot.block)), "used a state that another chunk writes");
        Some(recurrence.from.map_or(0, |block| storage[&(Recurrent, block)][0]))
    }
}

pub(crate) struct Rig {
    pub(crate) info: EngineInfo,
    pub(crate) scheduler: Scheduler,
    pub(crate) store: Arc<KvStore>,
    pub(crate) fake: Fake,
    pub(crate) now: Instant,
}

impl Rig {
    pub(crate) fn new(block_size: usize, num_blocks: usize, budget: usize, max_num_seqs: usize) -> Self {
        Self::of(Layers::DENSE, block_size, num_blocks, budget, max_num_seqs)
    }

    /// Its cache is just large enough for one sequence of `longest` blocks.
    pub(crate) fn of(layers: Layers, block_size: usize, longest: usize, budget: usize, max_num_seqs: usize) -> Self {
        let (max_model_len, cache) = (block_size * longest, layers.shape(block_size));
        let mut info = EngineInfo {
            max_model_len,
            vocab_size: VOCAB,
            start_token: 1,
            block_size,
            cache,
            cache_bytes: 0,
            num_blocks: 0,
            max_num_batched_tokens: budget,
            max_num_seqs,
            lookup: None,
        };
        info.cache_bytes = info.bytes_for(max_model_len);
        info.num_blocks = info.cache_bytes / cache.kv_bytes();
        let memory = Memory { blocks: Arc::default(), layers, info };
        let fake = Fake { info, memory, fixed: None, fail_next: false, last_batch: Vec::new() };
        let store = KvStore::new(&info, fake.memory());
        Self { info, scheduler: Scheduler::new(info, Isa::best(), store.clone()), store, fake, now: Instant::now() }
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
        let chain = Arc::new(Chain::new(self.info.block_size, None, prompt.to_vec()));
        self.store.import(&chain, self.store.handover(&chain))
    }

    pub(crate) fn add(&mut self, request: Request) -> Generation {
        self.add_together([request]).remove(0)
    }

    /// Adds the choices or prompts of one client request.
    pub(crate) fn add_together(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Generation> {
        let new = |request| Sequence::new(request, &self.info, self.now).unwrap();
        let (sequences, generations): (Vec<_>, _) = requests.into_iter().map(new).unzip();
        self.scheduler.add(sequences);
        generations
    }

    pub(crate) fn step(&mut self) {
        self.scheduler.step(&mut self.fake, self.now);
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
