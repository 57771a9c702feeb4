//! A modelled worker: continuous batching with chunked prefill, as vLLM and kvloom's engine do it.
//!
//! Each step gives every running reply a token, and the rest of its budget to prompts, oldest first. Room for a whole
//! reply is taken at the start, so nothing is preempted.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use kvloom_route::{Readings, Seconds, Tokens};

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
    waiting: VecDeque<Task>,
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
        let (waiting, prefilling, decoding) = Default::default();
        let cache = Cache::new(speeds.cache_tokens);
        Self { speeds, cache, waiting, prefilling, decoding, context: 0, steps: 0, stride: None }
    }

    /// When it must next be advanced.
    pub(super) fn due(&self) -> Option<Seconds> {
        self.stride.map(|Stride { start, each, steps }| start + each * steps as f64)
    }

    /// What its metrics page would say.
    pub(super) fn readings(&self) -> Readings {
        let (waiting, running) = (self.waiting.len() as f64, (self.prefilling.len() + self.decoding.len()) as f64);
        Readings { waiting, running, kv_usage: self.cache.usage(), ..Readings::default() }
    }

    /// The task must fit an empty cache.
    pub(super) fn add(&mut self, now: Seconds, task: Task, rng: &mut Rng) {
        self.waiting.push_back(task);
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
            let Prefill { task, computed, .. } = &mut self.prefilling[turn];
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
        let has_seat = self.prefilling.len() + self.decoding.len() < self.speeds.max_sequences;
        let matched = self.waiting.front().filter(|_| has_seat).and_then(|task| self.cache.pin(&task.blocks));
        let Some((matched, task)) = matched.and_then(|matched| Some((matched, self.waiting.pop_front()?))) else {
            return false;
        };
        let cached = matched.min(task.prompt - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
        let computed = if task.is_imported { task.prompt - 1 } else { cached };
        self.prefilling.push_back(Prefill { task, cached, computed });
        true
    }
}
