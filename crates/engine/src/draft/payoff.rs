//! Whether guessing pays: what steps and the draft's passes take, and how often the draft is right.
//!
//! Times are in seconds. Every figure is a moving average, so it follows the text, the context and the machine's load.

use std::time::Duration;

/// A reply is taken to go on for as long as it has so far, and at least for this many tokens.
pub(super) const LEAST_HORIZON: usize = 96;
/// While guessing does not pay, this share of the engine's time goes to finding out whether it does again.
const PROBING_SHARE: f64 = 0.02;
/// The most time that is saved up for that.
const MOST_PROBING: f64 = 0.25;
/// The weight of the latest time, and of the latest guess, in their averages.
const TIME_WEIGHT: f64 = 0.05;
const GUESS_WEIGHT: f64 = 0.06;
/// The draft's probabilities fall into this many classes, each with its own record.
const CLASSES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stance {
    Guessing,
    /// Guessing does not pay, but some time is saved up for another try.
    Probing,
    Resting,
}

/// The time of a forward pass as a straight line in its rows.
#[derive(Default)]
struct Line {
    samples: f64,
    rows: f64,
    time: f64,
    variance: f64,
    covariance: f64,
}

impl Line {
    fn add(&mut self, rows: usize, time: Duration) {
        self.samples += 1.0;
        let weight = TIME_WEIGHT.max(self.samples.recip());
        // One pass that the system interrupted says little of the next.
        let most = if self.samples > 1.0 { 2.0 * self.at(rows) } else { f64::MAX };
        let (more_rows, more_time) = (rows as f64 - self.rows, time.as_secs_f64().min(most) - self.time);
        (self.rows, self.time) = (self.rows + weight * more_rows, self.time + weight * more_time);
        self.variance = (1.0 - weight) * (self.variance + weight * more_rows * more_rows);
        self.covariance = (1.0 - weight) * (self.covariance + weight * more_rows * more_time);
    }

    /// Until passes of different sizes have shown otherwise, one more row costs a tenth of the first.
    fn per_row(&self) -> f64 {
        const PRIOR_VARIANCE: f64 = 0.1;
        let (prior, most) = (self.time / (self.rows + 9.0), self.time / self.rows.max(1.0));
        ((self.covariance + PRIOR_VARIANCE * prior) / (self.variance + PRIOR_VARIANCE)).max(prior / 10.0).min(most)
    }

    fn at(&self, rows: usize) -> f64 {
        self.time + self.per_row() * (rows as f64 - self.rows)
    }
}

pub(super) struct Payoff {
    step: Line,
    /// The draft's passes that guess, and those that read a text.
    guessing: Line,
    reading: Line,
    /// How often a guess is right if those before it were: in all, and by its probability.
    right: f64,
    right_by_class: [f64; CLASSES],
    /// The time that probing may take now.
    probing: f64,
}

impl Default for Payoff {
    /// A draft is trusted until it has been tried.
    fn default() -> Self {
        let right_by_class = std::array::from_fn(|class| (class as f64 + 1.0) / (CLASSES as f64 + 0.5));
        let (step, guessing, reading) = Default::default();
        Self { step, guessing, reading, right: 0.6, right_by_class, probing: 0.0 }
    }
}

fn class(probability: f32) -> usize {
    ((probability * CLASSES as f32) as usize).min(CLASSES - 1)
}

impl Payoff {
    /// What a token costs without guesses while this many sequences decode.
    fn token(&self, decoding: usize) -> f64 {
        self.step.at(decoding) / decoding as f64
    }

    /// What a first guess for each sequence is expected to save in a step.
    fn saving(&self, decoding: usize) -> f64 {
        decoding as f64 * (self.right * self.token(decoding) - self.step.per_row()) - self.guessing.at(decoding)
    }

    pub(super) fn stance(&self, decoding: usize) -> Stance {
        if self.step.samples == 0.0 {
            Stance::Resting
        } else if self.saving(decoding) > 0.0 {
            Stance::Guessing
        } else if self.probing > 0.0 {
            Stance::Probing
        } else {
            Stance::Resting
        }
    }

    /// Whether to read `now` of the `unread` tokens of a sequence that is expected to go on for `horizon` more.
    pub(super) fn is_worth_reading(
        &self,
        stance: Stance,
        decoding: usize,
        unread: usize,
        now: usize,
        horizon: usize,
    ) -> bool {
        let line = if self.reading.samples > 0.0 { &self.reading } else { &self.guessing };
        match stance {
            Stance::Guessing if unread <= 2 => true,
            Stance::Guessing if line.at(unread) < horizon as f64 * self.saving(decoding) / decoding as f64 => true,
            _ => line.at(now).max(self.guessing.at(1)) < self.probing,
        }
    }

    /// That a guess with this probability is right, if those before it are.
    pub(super) fn chance(&self, probability: f32) -> f64 {
        self.right_by_class[class(probability)]
    }

    /// Whether a guess that counts with this chance saves more than its row in the step costs.
    pub(super) fn is_worth_a_row(&self, decoding: usize, chance: f64) -> bool {
        chance * self.token(decoding) > self.step.per_row()
    }

    /// Whether to guess once more for sequences whose guesses so far are right with these chances. A token is worth
    /// less by then, since the steps that follow would guess too.
    pub(super) fn is_worth_a_pass(&self, decoding: usize, chances: &[f64]) -> bool {
        let token = self.token(decoding) - self.saving(decoding).max(0.0) / decoding as f64 / (1.0 + self.right);
        let saving: f64 =
            chances.iter().map(|chance| (chance * self.right * token - self.step.per_row()).max(0.0)).sum();
        saving > self.guessing.at(chances.len())
    }

    pub(super) fn drafted(&mut self, rows: usize, time: Duration) {
        if rows > crate::lookup::SPARE_ROWS { &mut self.reading } else { &mut self.guessing }.add(rows, time);
    }

    pub(super) fn checked(&mut self, probability: f32, was_right: bool) {
        for average in [&mut self.right, &mut self.right_by_class[class(probability)]] {
            *average += GUESS_WEIGHT * (f64::from(was_right) - *average);
        }
    }

    /// A step of `rows` rows, none of them a prompt's.
    pub(super) fn stepped(&mut self, rows: usize, time: Duration) {
        self.step.add(rows, time);
    }

    /// Any step, and the draft's work before it. Guessing that pays leaves nothing saved up, and no debt.
    pub(super) fn passed(&mut self, step: Duration, drafting: Duration) {
        self.probing =
            (self.probing + PROBING_SHARE * step.as_secs_f64() - drafting.as_secs_f64()).clamp(0.0, MOST_PROBING);
    }
}
