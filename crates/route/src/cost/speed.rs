//! How fast an endpoint works, and how much it must be given to stay busy, learned from its replies.
//!
//! ```text
//! latency = base + per_token × work + per_output × later tokens + contention × overlap
//! ```
//!
//! The work is the uncached tokens, with the deep ones counting for more. The overlap is the time that a request spent
//! beside earlier prompts. Contention is 1 on an endpoint that computes prompts one after another, and 0 on one that
//! has room for them all.
//!
//! An endpoint whose batch is full starts requests at a pace that their prompts do not explain, and the fit would take
//! that for a base, which nobody waits behind. So a token is never priced far below the pace at which a line moves.

use crate::cost::fit::Fit;
use crate::{Seconds, Tokens};

/// A guess until the first reply. Only ratios of prices matter, so any would do.
pub(crate) const DEFAULT_PER_TOKEN: Seconds = 1e-4;
/// About how many replies the fit remembers.
pub(crate) const MEMORY: f64 = 64.0;
/// A worker's first replies are often slow.
pub(crate) const RELIABLE_SAMPLES: u32 = 8;
/// A reply this short is as good as a first token.
const FEW_TOKENS: Tokens = 4;
/// Where the replies are too alike to tell the terms apart, the base and an output token are taken to cost as much
/// as this many prompt tokens.
const BASE_TOKENS: f64 = 128.0;
const OUTPUT_TOKENS: f64 = 64.0;
const GUESS_WEIGHT: f64 = 1e-3;
/// The share by which a whole reply's time varies by chance. Prompts' times are believed only beyond that noise.
const REPLY_NOISE: f64 = 0.1;
/// A fit over a few prompts, none longer than `SHORT_PROMPT`, is discarded if it makes a prompt token this many times
/// cheaper than `BASE_TOKENS` and `OUTPUT_TOKENS` would.
const IMPLAUSIBLE: f64 = 16.0;
const SHORT_PROMPT: f64 = 256.0;
/// The backlog that keeps an endpoint fed, in bases: enough to cover the way there and to fill its next step.
const FED_BASES: f64 = 2.0;
/// Timers are no finer.
const MIN_FED: Seconds = 0.002;
/// An endpoint that is given one prompt at a time cannot show that it could take more. After this many requests
/// with no such evidence, one is sent regardless.
const PROBE_INTERVAL: u32 = 32;
/// The share of a line's pace below which the fit is not believed.
const LINE_SHARE: f64 = 0.5;

/// One request as it was timed, to its first token or, if it was not streamed, to its end.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Sample {
    pub work: Tokens,
    pub later_tokens: Tokens,
    pub latency: Seconds,
    pub overlap: Seconds,
    /// The endpoint's backlog when the request was sent.
    pub backlog: Seconds,
}

#[derive(Debug)]
pub(crate) struct SpeedModel {
    fit: Fit,
    /// The total weight of the samples in the fit.
    weight: f64,
    /// The most work that one sample has had.
    longest: f64,
    pub samples: u32,
    /// Recent first tokens, less recent whole replies. While there are any, whole replies are not needed.
    first_tokens: u32,
    pub base: Seconds,
    pub per_token: Seconds,
    per_output: Seconds,
    pub contention: f64,
    /// The backlog that the endpoint takes without making requests wait. Unbounded until one has waited.
    room: Seconds,
    until_probe: u32,
    /// The shortest time to a first token, which bounds the part of a wait that a base can explain.
    fastest: Seconds,
    /// Fading sums over first tokens: the time that requests spent at the head of a line, and all requests' work.
    line_time: Seconds,
    line_work: f64,
}

impl Default for SpeedModel {
    fn default() -> Self {
        Self {
            fit: Fit::default(),
            weight: 0.0,
            longest: 0.0,
            samples: 0,
            first_tokens: 0,
            base: 0.0,
            per_token: DEFAULT_PER_TOKEN,
            per_output: 0.0,
            contention: 1.0,
            room: Seconds::INFINITY,
            until_probe: PROBE_INTERVAL,
            fastest: Seconds::INFINITY,
            line_time: 0.0,
            line_work: 0.0,
        }
    }
}

impl SpeedModel {
    pub(crate) fn prefill_time(&self, work: Tokens) -> Seconds {
        self.per_token * work as f64
    }

    /// The backlog beyond which another request would only wait.
    pub(crate) fn enough(&self) -> Seconds {
        if self.until_probe == 0 { Seconds::INFINITY } else { self.room.max(FED_BASES * self.base + MIN_FED) }
    }

    pub(crate) fn sent(&mut self) {
        self.until_probe = self.until_probe.checked_sub(1).unwrap_or(PROBE_INTERVAL);
    }

    pub(crate) fn observe(&mut self, sample: Sample) {
        if sample.latency <= 0.0 {
            return;
        }
        let x = [1.0, sample.work as f64, sample.later_tokens as f64];
        if sample.later_tokens <= FEW_TOKENS {
            self.first_tokens = (self.first_tokens + 1).min(MEMORY as u32);
            self.fastest = self.fastest.min(sample.latency);
            self.line_time *= 1.0 - 1.0 / MEMORY;
            self.line_work += sample.work as f64 - self.line_work / MEMORY;
            let overlap = (sample.overlap.min(sample.latency) - self.base.min(self.fastest)).max(0.0);
            if self.samples > 0 && overlap > sample.latency / 3.0 {
                self.contended(((sample.latency - self.alone(x)) / overlap).clamp(0.0, 1.0), sample);
            }
            self.learn(x, sample.latency - self.contention * overlap, (1.0 - overlap / sample.latency).powi(2));
        } else if let Some(fewer) = self.first_tokens.checked_sub(1) {
            self.first_tokens = fewer;
        } else {
            // Decoding hides the prompt's time so well that the fit will do for choosing, but not for holding.
            (self.room, self.line_time) = (Seconds::INFINITY, 0.0);
            self.learn(x, sample.latency, 1.0);
        }
    }

    /// Whether its speed is known well enough to be told from another's.
    pub(crate) fn is_reliable(&self) -> bool {
        self.first_tokens >= RELIABLE_SAMPLES
    }

    fn alone(&self, [_, work, later]: [f64; 3]) -> Seconds {
        self.base + self.per_token * work + self.per_output * later
    }

    /// Errors count in proportion, and one that is far off in either direction counts for no more than a total one.
    fn learn(&mut self, x: [f64; 3], time: Seconds, confidence: f64) {
        if confidence > 0.0 {
            let scale = if self.samples > 0 { time.max(self.alone(x)) } else { time };
            self.samples = self.samples.saturating_add(1);
            self.fit.fade(1.0 - confidence / MEMORY);
            let weight = confidence / (scale * scale);
            self.fit.add(x, time, weight);
            if x[2] > FEW_TOKENS as f64 {
                add_guesses(&mut self.fit, weight * (REPLY_NOISE * x[2]).powi(2));
            }
            self.longest = self.longest.max(x[1]);
            self.weight = self.weight * (1.0 - confidence / MEMORY) + weight;
            self.refit();
        }
    }

    /// `waited` is the share of its overlap by which a request was late.
    fn contended(&mut self, waited: f64, sample: Sample) {
        self.contention += (waited - self.contention) / 8.0;
        if waited < 0.5 {
            self.room = self.room.max(2.0 * sample.backlog);
        } else {
            self.room = self.room.min(sample.backlog) / 2.0;
            self.line_time += (sample.latency - sample.overlap).max(0.0);
        }
        self.until_probe = PROBE_INTERVAL;
    }

    fn refit(&mut self) {
        let solve = |guess_weight: f64| {
            let mut fit = self.fit;
            add_guesses(&mut fit, guess_weight * self.weight);
            fit.solve()
        };
        let mut solution = solve(GUESS_WEIGHT);
        if self.samples < RELIABLE_SAMPLES
            && self.longest <= SHORT_PROMPT
            && let Some(guessed) = solve(GUESS_WEIGHT.recip())
        {
            solution = solution.filter(|fitted| IMPLAUSIBLE * fitted[1] > guessed[1]).or(Some(guessed));
        }
        if let Some([base, per_token, per_output]) = solution {
            // Were prompts free, nothing would favour the worker that has one cached.
            let least = (LINE_SHARE * self.line_time / self.line_work.max(1.0)).max(1e-7);
            (self.base, self.per_token, self.per_output) = (base.max(0.0), per_token.max(least), per_output.max(0.0));
        }
    }
}

/// Adds the equations `base = BASE_TOKENS × per_token` and `per_output = OUTPUT_TOKENS × per_token`.
fn add_guesses(fit: &mut Fit, weight: f64) {
    fit.add([1.0, -BASE_TOKENS, 0.0], 0.0, weight);
    fit.add([0.0, -OUTPUT_TOKENS, 1.0], 0.0, weight);
}
