//! From logits to a token. A choice depends only on the logits, the request and the output so far.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use kvloom_model::Isa;

use crate::constraint::Progress;
use crate::request::{Logprobs, Request, Sampling};

/// Below this temperature sampling is greedy.
const MIN_TEMPERATURE: f32 = 1e-5;

pub(crate) struct Sampler {
    settings: Sampling,
    seed: u64,
    generated: u64,
    /// How often each token has been generated.
    counts: HashMap<u32, f32>,
    /// The tokens of the prompt and output, if there is a repetition penalty.
    seen: Option<HashSet<u32>>,
    /// Locked only because it caches as it goes.
    progress: Option<Mutex<Box<dyn Progress>>>,
}

impl Sampler {
    pub(crate) fn new(request: &Request) -> Self {
        let settings = request.sampling.clone();
        Self {
            // Scrambled, so that neighbouring seeds do not give shifted copies of one stream.
            seed: settings.seed.map_or_else(|| fastrand::u64(..), |seed| fastrand::Rng::with_seed(seed).u64(..)),
            generated: 0,
            counts: HashMap::new(),
            seen: (settings.repetition_penalty != 1.0).then(|| request.prompt.iter().copied().collect()),
            progress: request.constraint.as_ref().map(|constraint| Mutex::new(constraint.start())),
            settings,
        }
    }

    /// Chooses the next token: one of `banned` only if the constraint leaves no other. Spoils `logits`.
    pub(crate) fn choose(&self, isa: Isa, logits: &mut [f32], banned: &[u32]) -> Result<u32, String> {
        let Some(progress) = &self.progress else {
            self.adjust(logits, banned);
            return Ok(self.draw(isa, logits));
        };
        let mut progress = progress.lock().map_err(|error| error.to_string())?;
        progress.restrict(logits)?;
        self.adjust(logits, if progress.is_complete() { &[] } else { banned });
        Ok(progress.amend(self.draw(isa, &mut logits.to_vec()), logits))
    }

    fn draw(&self, isa: Isa, logits: &mut [f32]) -> u32 {
        if self.settings.temperature < MIN_TEMPERATURE || self.settings.top_k == 1 {
            return isa.argmax(logits) as u32;
        }
        isa.relative_probabilities(logits, self.settings.temperature);
        let draw = fastrand::Rng::with_seed(self.seed.wrapping_add(self.generated)).f64();
        let Sampling { top_k, top_p, min_p, .. } = self.settings;
        if top_k == 0 && top_p >= 1.0 && min_p <= 0.0 {
            return pick_from_all(logits, draw);
        }
        let candidates = self.candidates(logits);
        let weights: Vec<f32> = candidates.iter().map(|&(_, weight)| weight).collect();
        candidates.get(pick(&weights, draw * total(&weights)).0).map_or(0, |&(token, _)| token)
    }

    /// Counts a token as generated.
    pub(crate) fn accept(&mut self, token: u32) {
        self.generated += 1;
        if let Some(Ok(progress)) = self.progress.as_mut().map(Mutex::get_mut) {
            progress.accept(token);
        }
        if self.settings.presence_penalty != 0.0 || self.settings.frequency_penalty != 0.0 {
            *self.counts.entry(token).or_default() += 1.0;
        }
        if let Some(seen) = &mut self.seen {
            seen.insert(token);
        }
    }

    fn adjust(&self, logits: &mut [f32], banned: &[u32]) {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty, .. } = self.settings;
        for &(token, bias) in &self.settings.logit_bias {
            logits[token as usize] += bias;
        }
        for &token in self.seen.iter().flatten() {
            let logit = &mut logits[token as usize];
            *logit =
                if *logit > 0.0 { (*logit / repetition_penalty).min(f32::MAX) } else { *logit * repetition_penalty };
        }
        for (&token, count) in &self.counts {
            logits[token as usize] -= presence_penalty + frequency_penalty * count;
        }
        for &token in banned {
            logits[token as usize] = f32::NEG_INFINITY;
        }
    }

    /// The tokens that min-p, then top-k, then top-p leave. The likeliest has weight 1.
    fn candidates(&self, weights: &[f32]) -> Vec<(u32, f32)> {
        let Sampling { top_k, top_p, min_p, .. } = self.settings;
        let above =
            |floor: f32| (0..).zip(weights.iter().copied()).filter(move |&(_, weight)| weight >= floor).collect();
        let (mut kept, mass): (Vec<_>, _) = if top_k > 0 || min_p > 0.0 {
            let mut kept: Vec<_> = if top_k > 0 { likeliest(weights, top_k) } else { above(min_p) };
            kept.retain(|&(_, weight)| weight >= min_p);
            let mass = kept.iter().map(|&(_, weight)| f64::from(weight)).sum();
            (kept, mass)
        } else {
            // All the tokens below this floor together weigh less than top-p cuts off, so none needs sorting.
            let mass = total(weights);
            (above(((1.0 - top_p) * mass as f32 / weights.len() as f32).min(1.0)), mass)
        };
        if top_p < 1.0 {
            kept.sort_unstable_by(best_first);
            let mut before = 0.0;
            let needed = kept.iter().take_while(|&&(_, weight)| {
                let short = before < f64::from(top_p) * mass;
                before += f64::from(weight);
                short
            });
            kept.truncate(needed.count().max(1));
        }
        kept
    }
}

/// Sums in a fixed order that the compiler can vectorise.
fn total(weights: &[f32]) -> f64 {
    let (chunks, tail) = weights.as_chunks::<8>();
    let lanes =
        chunks.iter().fold([0.0; 8], |sums, chunk| std::array::from_fn(|lane| sums[lane] + f64::from(chunk[lane])));
    lanes.into_iter().chain(tail.iter().copied().map(f64::from)).sum()
}

/// Lays the weights end to end. Returns the one that `target` falls in, and how far into it. Never one that is zero.
fn pick(weights: &[impl Copy + Into<f64>], mut target: f64) -> (usize, f64) {
    let mut last = (0, 0.0);
    for (index, weight) in weights.iter().map(|&weight| weight.into()).enumerate().filter(|&(_, weight)| weight > 0.0) {
        last = (index, target);
        if target < weight {
            break;
        }
        target -= weight;
    }
    last
}

/// [`pick`] over a whole vocabulary: first a stretch of it, then a token there.
fn pick_from_all(weights: &[f32], draw: f64) -> u32 {
    const STRETCH: usize = 256;
    let totals: Vec<f64> = weights.chunks(STRETCH).map(total).collect();
    let (stretch, target) = pick(&totals, draw * totals.iter().sum::<f64>());
    let start = stretch * STRETCH;
    (start + pick(&weights[start..weights.len().min(start + STRETCH)], target).0) as u32
}

fn best_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` tokens with the highest values, best first; among equals, the lowest ids.
fn likeliest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.min(values.len());
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &value) in (0..).zip(values).filter(|_| count > 0) {
        if value > floor {
            kept.push((token, value));
            if kept.len() == 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, best_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}

/// The logprobs of `token` and of the `top` likeliest tokens.
pub(crate) fn logprobs(isa: Isa, logits: &[f32], token: u32, top: usize) -> Logprobs {
    let (total, own) = (isa.log_sum_exp(logits), logits[token as usize]);
    Logprobs {
        logprob: own - total,
        rank: 1 + logits.iter().map(|&logit| u32::from(logit > own)).sum::<u32>(),
        top: likeliest(logits, top).into_iter().map(|(token, logit)| (token, logit - total)).collect(),
    }
}
