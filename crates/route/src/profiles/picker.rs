//! The last stage of a profile.

use std::num::NonZeroUsize;

use fastrand::Rng;

use super::cycle::Candidate;

#[derive(Clone, Copy, Debug)]
pub struct Picker {
    pub draw: Draw,
    /// The choice and its fallbacks.
    pub most: NonZeroUsize,
}

#[derive(Clone, Copy, Debug)]
pub enum Draw {
    /// Ties go by chance.
    MaxScore,
    Uniform,
    /// Draws in proportion to score.
    Weighted,
}

impl Default for Picker {
    fn default() -> Self {
        Self { draw: Draw::MaxScore, most: NonZeroUsize::MIN }
    }
}

impl Picker {
    /// Moves the picks to the front, and returns their number.
    pub(crate) fn pick(self, rng: &mut Rng, candidates: &mut [Candidate]) -> usize {
        let picks = self.most.get().min(candidates.len());
        for place in 0..picks {
            let drawn = self.draw.one(rng, &candidates[place..]).unwrap_or(0);
            candidates.swap(place, place + drawn);
        }
        picks
    }
}

impl Draw {
    fn one(self, rng: &mut Rng, candidates: &[Candidate]) -> Option<usize> {
        let mut scores = candidates.iter().map(|candidate| candidate.score);
        match self {
            Self::MaxScore => {
                let top = scores.clone().fold(f64::NEG_INFINITY, f64::max);
                let mut tied = scores.enumerate().filter(|&(_, score)| score == top);
                tied.nth(rng.usize(..tied.clone().count().max(1))).map(|(position, _)| position)
            }
            Self::Weighted if let total @ f64::MIN_POSITIVE.. = scores.clone().map(|score| score.max(0.0)).sum() => {
                let mut left = rng.f64() * total;
                scores.position(|score| {
                    left -= score.max(0.0);
                    left < 0.0
                })
            }
            Self::Weighted | Self::Uniform => Some(rng.usize(..candidates.len())),
        }
    }
}
