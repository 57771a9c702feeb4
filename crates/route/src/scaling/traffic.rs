//! The sample of recent legs, in the terms of the model: what each would cost with and without its cache, and how the
//! time of a step grows with the batch.

use super::meter::{Capacity, Demand, Sample, batch_of};
use crate::{PrefixMatch, Seconds, Tokens};

/// The time constant of the samples' weights.
const MEMORY: Seconds = 200.0;
/// Idle times are told apart by factors of √2, from a second to about an hour.
pub(super) const IDLE_CLASSES: usize = 25;
/// Where batches are too alike to show it, one that fills the cache is taken to add this many empty steps to a step.
const FULL_BATCH_STEPS: f64 = 2.0;
/// That guess weighs as much as batches with this standard deviation.
const GUESS_SPREAD: f64 = 0.01;
/// At least this share of a step is taken not to depend on the batch.
const MIN_FIXED_SHARE: f64 = 0.1;
/// A reply's timing counts by its length, up to this.
const LONG_REPLY: f64 = 256.0;

pub(super) fn idle_time(class: usize) -> Seconds {
    (class as f64 / 2.0).exp2()
}

/// One sampled leg.
#[derive(Clone, Copy, Debug)]
pub(super) struct Leg {
    /// Its share of all legs.
    pub share: f64,
    pub idle_class: usize,
    /// Its prefill, if what it reuses is still cached and if not. `None` if another leg computes the prompt.
    pub prefill: Option<(Seconds, Seconds)>,
    pub later_tokens: f64,
}

/// The legs that reuse tokens after about the same idle time. Each figure is a sum over them, for one leg of all.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct IdleClass {
    pub tokens: f64,
    /// The prefill that a cache hit saves.
    pub saved: Seconds,
}

/// The time of a step that only decodes: `fixed + per_batch × batch`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub fixed: Seconds,
    pub per_batch: Seconds,
}

/// Each number is a mean over legs.
#[derive(Debug)]
pub(super) struct Traffic {
    pub legs: Vec<Leg>,
    pub idle: [IdleClass; IDLE_CLASSES],
    pub step: Step,
    /// The prefill with caches without limit, and that which the workers have done.
    pub least_prefill: Seconds,
    pub done_prefill: Seconds,
    pub later_tokens: f64,
    /// What a leg adds to the batch, summed over its steps.
    pub batch_steps: f64,
    /// The tokens that are a leg's conversation's own, and those summed over its steps.
    pub own_tokens: f64,
    pub own_token_steps: f64,
    /// The tokens that a leg adds to the caches. In the long run, as many are never used again.
    pub new_tokens: f64,
    /// The share of legs that are later turns, and the pause before one of those.
    pub turn_share: f64,
    pub pause: Seconds,
    pub duration: Seconds,
}

impl Traffic {
    /// `None` without samples. If no reply has told its length, a token is taken to last `guessed_pace`.
    pub(super) fn of(demand: &Demand, guessed_pace: Seconds) -> Option<Self> {
        let Capacity { memory, per_token, .. } = demand.capacity;
        let latest = demand.samples.last()?.ended;
        let weight = |sample: &Sample| sample.weight * ((sample.ended - latest) / MEMORY).exp();
        let weighted = Vec::from_iter(demand.samples.iter().map(|sample| (weight(sample), sample)));
        let total: f64 = weighted.iter().map(|(weight, _)| weight).sum();
        let pace = pace(&weighted).unwrap_or(guessed_pace);
        let mut traffic = Self {
            legs: Vec::with_capacity(weighted.len()),
            idle: Default::default(),
            step: Step::fit(&weighted).unwrap_or(Step { fixed: pace, per_batch: 0.0 }),
            least_prefill: 0.0,
            done_prefill: 0.0,
            later_tokens: 0.0,
            batch_steps: 0.0,
            own_tokens: 0.0,
            own_token_steps: 0.0,
            new_tokens: 0.0,
            turn_share: 0.0,
            pause: 0.0,
            duration: 0.0,
        };
        for &(weight, sample) in &weighted {
            let (share, Sample { prompt, recurrence, .. }) = (weight / total, *sample);
            let time = |matched: Tokens| {
                per_token * PrefixMatch { matched, total: prompt, ..Default::default() }.work() as f64
            };
            let prefill = sample.cached.map(|_| (time(recurrence.reused), time(recurrence.common)));
            let later_tokens = sample.later_tokens.map_or(sample.writing() / pace, |tokens| tokens as f64);
            let idle_class = ((2.0 * recurrence.idle.log2()).round() as usize).min(IDLE_CLASSES - 1);
            traffic.legs.push(Leg { share, idle_class, prefill, later_tokens });

            let ((warm, cold), class) = (prefill.unwrap_or_default(), &mut traffic.idle[idle_class]);
            class.tokens += share * (recurrence.reused - recurrence.common) as f64;
            class.saved += share * (cold - warm);
            let own_tokens = (prompt - recurrence.shared()) as f64 + later_tokens;
            traffic.least_prefill += share * warm;
            traffic.done_prefill += share * sample.cached.map_or(0.0, time);
            traffic.later_tokens += share * later_tokens;
            traffic.batch_steps += share * later_tokens * batch_of(1.0, prompt as f64, memory);
            traffic.own_tokens += share * own_tokens;
            traffic.own_token_steps += share * own_tokens * later_tokens;
            traffic.new_tokens += share * ((prompt - recurrence.reused) as f64 + later_tokens);
            traffic.duration += share * sample.duration;
            if recurrence.is_turn {
                traffic.turn_share += share;
                traffic.pause += share * recurrence.idle;
            }
        }
        traffic.pause /= traffic.turn_share.max(f64::MIN_POSITIVE);
        Some(traffic)
    }
}

impl Sample {
    /// From its first token, or else from its placement, to its end.
    pub(super) fn writing(&self) -> Seconds {
        self.duration - self.first_token.unwrap_or(0.0)
    }
}

/// The time for a token of the replies whose lengths are known.
fn pace(weighted: &[(f64, &Sample)]) -> Option<Seconds> {
    let (mut time, mut tokens) = (0.0, 0.0);
    for &(weight, sample) in weighted {
        if let Some(later @ 1..) = sample.later_tokens {
            (time, tokens) = (time + weight * sample.writing(), tokens + weight * later as f64);
        }
    }
    (time > 0.0 && tokens > 0.0).then(|| time / tokens)
}

impl Step {
    /// By least squares, over the replies whose lengths are known.
    fn fit(weighted: &[(f64, &Sample)]) -> Option<Self> {
        let mut sums = [0.0; 5];
        for &(weight, sample) in weighted {
            if let Some(later @ 1..) = sample.later_tokens {
                let (batch, time) = (sample.batch, sample.decoding / later as f64);
                let weight = weight * LONG_REPLY.min(later as f64);
                for (sum, term) in sums.iter_mut().zip([1.0, batch, time, batch * batch, batch * time]) {
                    *sum += weight * term;
                }
            }
        }
        let [_, batch, time, square, product] = sums.map(|sum| sum / sums[0]);
        (time > 0.0).then(|| {
            let guess = FULL_BATCH_STEPS * time / (1.0 + FULL_BATCH_STEPS * batch);
            let guess_weight = GUESS_SPREAD * GUESS_SPREAD;
            let slope = (product - batch * time + guess_weight * guess) / (square - batch * batch + guess_weight);
            let per_batch = slope.max(0.0).min((1.0 - MIN_FIXED_SHARE) * time / batch);
            Self { fixed: time - per_batch * batch, per_batch }
        })
    }
}
