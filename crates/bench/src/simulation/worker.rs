//! A modelled worker: continuous batching with chunked prefill, as vLLM and kvloom's engine do it.
//!
//! Each step gives every running reply a token, and the rest of its budget to prompts, oldest first. Room for a whole
//! reply is taken at the start, so nothing is preempted. A prompt that loads or pulls KV takes its room first, and is
//! left out of the steps until that has come.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use kvloom_route::{Readings, Seconds, Tokens, TransferTotals};

use super::cache::{Block, Cache};
use crate::speeds::Speeds;

/// A hit is in whole blocks of a real cache.
pub(super) const BLOCK_TOKENS: Tokens = 16;
/// Steps that only decode are taken together, up to so many, so the cost does not grow with the length of replies.
const MAX_STRIDE: u64 = 256;
/// A step's time is off by up to this share, so that the router learns from imperfect timings.
const JITTER: f64 = 0.05;

pub(super) struct Task {
    pub flight: usize,
    /// Those of the prompt, then one for the reply.
    pub blocks: Vec<Block>,
    pub prompt: Tokens,
    pub output: Tokens,
    /// Whether another worker has computed the prompt.
    pub is_imported: bool,
    pub offer: Option<Offer>,
}

impl Task {
    /// The tokens that a match saves it: whole blocks, short of the last token.
    fn usable(&self, matched: Tokens) -> Tokens {
        matched.min(self.prompt - 1) / BLOCK_TOKENS * BLOCK_TOKENS
    }
}

/// The start of a prompt that another worker can give.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    source: usize,
    tokens: Tokens,
    in_memory: Tokens,
}

/// The KV that a task waits for.
pub(super) struct Fetch {
    pub flight: usize,
    /// From the worker's own slower tier.
    pub loaded: Tokens,
    /// From the worker `source`, which first loads `from_tier` of them.
    pub pulled: Tokens,
    pub source: usize,
    pub from_tier: Tokens,
}

pub(super) enum News {
    FirstToken { flight: usize, cached: Tokens },
    Finished { flight: usize },
}

struct Prefill {
    task: Task,
    cached: Tokens,
    /// By the end of the current step.
    computed: Tokens,
}

impl Prefill {
    /// Of a match that the cache shows for `blocks`, the part that does not wait for this prefill.
    fn limit(&self, blocks: &[Block], matched: Tokens) -> Tokens {
        let shared = self.task.blocks.iter().zip(blocks).take_while(|(own, other)| own == other);
        if shared.map(|(own, _)| own.1).sum::<Tokens>() > self.computed { matched.min(self.computed) } else { matched }
    }
}

/// Steps of equal length.
#[derive(Clone, Copy)]
struct Stride {
    start: Seconds,
    each: Seconds,
    steps: u64,
}

pub(super) struct Worker<'a> {
    speeds: &'a Speeds,
    pub cache: Cache,
    tier: Option<Cache>,
    /// The fetches that it has asked for, until they are started.
    pub fetches: Vec<Fetch>,
    /// What its counters of those would say.
    pub totals: TransferTotals,
    waiting: VecDeque<Task>,
    fetching: Vec<Prefill>,
    prefilling: VecDeque<Prefill>,
    /// By the step that ends each.
    decoding: BTreeMap<(u64, usize), Task>,
    /// The tokens that those attend to.
    context: Tokens,
    steps: u64,
    stride: Option<Stride>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(speeds: &'a Speeds) -> Self {
        let (fetches, totals, waiting, fetching, prefilling, decoding, context, steps, stride) = Default::default();
        let (cache, tier) =
            (Cache::new(speeds.cache_tokens), speeds.transfers.tier.map(|tier| Cache::new(tier.tokens)));
        Self { speeds, cache, tier, fetches, totals, waiting, fetching, prefilling, decoding, context, steps, stride }
    }

    /// When it must next be advanced.
    pub(super) fn due(&self) -> Option<Seconds> {
        self.stride.map(|Stride { start, each, steps }| start + each * steps as f64)
    }

    /// What its metrics page would say.
    pub(super) fn readings(&self) -> Readings {
        let waiting = (self.waiting.len() + self.fetching.len()) as f64;
        let running = (self.prefilling.len() + self.decoding.len()) as f64;
        Readings { waiting, running, kv_usage: self.cache.usage(), ..Readings::default() }
    }

    /// The task must fit an empty cache.
    pub(super) fn add(&mut self, now: Seconds, task: Task, rng: &mut Rng) {
        // A fetch need not wait for the end of a step.
        let fetches_at_once = self.waiting.is_empty() && self.reach(&task).is_some();
        self.waiting.push_back(task);
        if !(fetches_at_once && self.admit()) {
            self.wake(now, rng);
        }
    }

    /// The KV that a flight has waited for has come.
    pub(super) fn resume(&mut self, now: Seconds, flight: usize, rng: &mut Rng) {
        for prefill in self.fetching.extract_if(.., |prefill| prefill.task.flight == flight) {
            self.prefilling.push_back(Prefill { computed: prefill.cached, ..prefill });
        }
        self.wake(now, rng);
    }

    /// What it has computed of a prompt. `source` is its own number. Serving a pull does not make blocks any newer.
    pub(super) fn offer(&self, source: usize, blocks: &[Block]) -> Offer {
        let unfinished = self.prefilling.iter().chain(&self.fetching);
        let in_memory = unfinished.fold(self.cache.matched(blocks), |matched, one| one.limit(blocks, matched));
        Offer { source, tokens: in_memory.max(self.tier.as_ref().map_or(0, |tier| tier.matched(blocks))), in_memory }
    }

    /// Has the next step begin as soon as it can.
    fn wake(&mut self, now: Seconds, rng: &mut Rng) {
        match &mut self.stride {
            Some(stride) => stride.steps = stride.steps.min(((now - stride.start) / stride.each) as u64 + 1),
            None => self.plan(now, rng),
        }
    }

    /// Ends the steps that are due, and starts the next.
    pub(super) fn advance(&mut self, now: Seconds, rng: &mut Rng) -> Vec<News> {
        let (steps, mut news) = (self.stride.take().map_or(0, |stride| stride.steps), Vec::new());
        self.steps += steps;
        self.context += steps * self.decoding.len() as u64;
        while let Some(Prefill { task, cached, .. }) =
            self.prefilling.pop_front_if(|one| one.computed == one.task.prompt)
        {
            news.push(News::FirstToken { flight: task.flight, cached });
            self.tier.iter_mut().for_each(|tier| tier.store(&task.blocks));
            self.context += task.prompt + 1;
            self.decoding.insert((self.steps + task.output - 1, task.flight), task);
        }
        while let Some(ended) = self.decoding.first_entry().filter(|first| first.key().0 <= self.steps) {
            let task = ended.remove();
            self.context -= task.prompt + task.output;
            self.cache.unpin(&task.blocks);
            news.push(News::Finished { flight: task.flight });
        }
        self.plan(now, rng);
        news
    }

    fn plan(&mut self, now: Seconds, rng: &mut Rng) {
        let (speeds, replies) = (self.speeds, self.decoding.len() as u64);
        let (mut budget, mut prefill_time, mut turn) = (speeds.max_batch_tokens.saturating_sub(replies), 0.0, 0);
        while budget > 0 && (turn < self.prefilling.len() || self.admit()) {
            let Some(Prefill { task, computed, .. }) = self.prefilling.get_mut(turn) else { continue };
            let chunk = budget.min(task.prompt - *computed);
            let attended = *computed as f64 + chunk as f64 / 2.0;
            prefill_time += chunk as f64 * (speeds.prefill_token_s + speeds.prefill_pair_s * attended);
            (*computed, budget, turn) = (*computed + chunk, budget - chunk, turn + 1);
        }
        let steps = match self.decoding.first_key_value() {
            _ if turn > 0 => 1,
            Some((&(last_step, _), _)) => MAX_STRIDE.min(last_step - self.steps),
            None => return,
        };
        let context = self.context + replies * steps / 2;
        let decode_time = speeds.decode_token_s * replies as f64 + speeds.decode_pair_s * context as f64;
        let each = (speeds.step_s + prefill_time + decode_time) * (1.0 + JITTER * (2.0 * rng.f64() - 1.0));
        self.stride = Some(Stride { start: now, each, steps });
    }

    /// False if nothing waits, or the oldest that does has no room.
    fn admit(&mut self) -> bool {
        let has_seat = self.fetching.len() + self.prefilling.len() + self.decoding.len() < self.speeds.max_sequences;
        let Some(next) = self.waiting.front().filter(|_| has_seat) else { return false };
        let reach = self.reach(next);
        let Some(matched) = self.cache.pin(&next.blocks) else { return false };
        let task = self.waiting.pop_front().expect("it was the oldest");
        if let Some([in_memory, local, cached]) = reach {
            let Offer { source, in_memory: theirs, .. } =
                task.offer.unwrap_or(Offer { source: 0, tokens: 0, in_memory });
            let (loaded, pulled, from_tier) =
                (local - in_memory, cached - local, cached.saturating_sub(local.max(theirs)));
            self.fetches.push(Fetch { flight: task.flight, loaded, pulled, source, from_tier });
            self.fetching.push(Prefill { task, cached, computed: in_memory });
        } else {
            let cached = task.usable(self.arrived(&task, matched));
            let computed = if task.is_imported { task.prompt - 1 } else { cached };
            self.prefilling.push_back(Prefill { task, cached, computed });
        }
        true
    }

    /// How much of a prompt is in memory, there or in the slower tier, and there or at its source. `None` if the task has
    /// nothing to fetch.
    fn reach(&self, task: &Task) -> Option<[Tokens; 3]> {
        if task.is_imported || self.tier.is_none() && task.offer.is_none() {
            return None;
        }
        let in_memory = self.arrived(task, self.cache.matched(&task.blocks));
        let local = in_memory.max(self.tier.as_ref().map_or(0, |tier| tier.matched(&task.blocks)));
        let reach =
            [in_memory, local, local.max(task.offer.map_or(0, |offer| offer.tokens))].map(|end| task.usable(end));
        (reach[2] > reach[0]).then_some(reach)
    }

    /// The part of a task's match that is not still on its way for another task.
    fn arrived(&self, task: &Task, matched: Tokens) -> Tokens {
        self.fetching.iter().fold(matched, |matched, one| one.limit(&task.blocks, matched))
    }
}
