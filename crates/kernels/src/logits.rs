//! The passes over a whole vocabulary that sampling needs.

use std::f32::consts::LOG2_E;

use crate::isa::Isa;
use crate::simd::{EXP2_FINE, Kernel, LANES, Simd};

impl Isa {
    /// The index of the largest logit; the lowest among equals.
    pub fn argmax(self, logits: &[f32]) -> usize {
        let largest = self.run(Largest(logits));
        // Looking at a whole chunk without a branch lets the compiler vectorise the search.
        let holds = |chunk: &[f32]| chunk.iter().fold(false, |found, &logit| found | (logit == largest));
        let start = logits.chunks(64).position(holds).unwrap_or(0) * 64;
        start + logits[start..].iter().position(|&logit| logit == largest).unwrap_or(0)
    }

    /// `ln Σ exp(logit)`.
    pub fn log_sum_exp(self, logits: &[f32]) -> f32 {
        let largest = self.run(Largest(logits));
        largest + self.run(SumExp { logits, largest }).ln()
    }

    /// Replaces each logit by `exp((logit − largest) / temperature)`: its probability relative to the likeliest.
    pub fn relative_probabilities(self, logits: &mut [f32], temperature: f32) {
        let largest = self.run(Largest(logits));
        self.run(Exp { logits, largest, scale: LOG2_E / temperature });
    }
}

/// The last, partial vector of some logits, filled up with −∞.
#[inline(always)]
fn padded(tail: &[f32]) -> [f32; LANES] {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    lanes[..tail.len()].copy_from_slice(tail);
    lanes
}

#[inline(always)]
fn relative<S: Simd>(s: S, logits: &[f32; LANES], largest: f32, scale: f32) -> S::Vector {
    s.exp2(s.mul(s.sub(s.load(logits), s.splat(largest)), s.splat(scale)), EXP2_FINE)
}

struct Largest<'a>(&'a [f32]);

impl Kernel for Largest<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> f32 {
        let (vectors, tail) = self.0.as_chunks();
        let mut largest = s.load(&padded(tail));
        for logits in vectors {
            largest = s.max(s.load(logits), largest);
        }
        s.largest(largest)
    }
}

struct SumExp<'a> {
    logits: &'a [f32],
    largest: f32,
}

impl Kernel for SumExp<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> f32 {
        let (vectors, tail) = self.logits.as_chunks();
        let mut sum = relative(s, &padded(tail), self.largest, LOG2_E);
        for logits in vectors {
            sum = s.add(sum, relative(s, logits, self.largest, LOG2_E));
        }
        s.sum(sum)
    }
}

struct Exp<'a> {
    logits: &'a mut [f32],
    largest: f32,
    scale: f32,
}

impl Kernel for Exp<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (vectors, tail) = self.logits.as_chunks_mut();
        let mut last = padded(tail);
        for logits in vectors.iter_mut().chain([&mut last]) {
            s.store(logits, relative(s, logits, self.largest, self.scale));
        }
        tail.copy_from_slice(&last[..tail.len()]);
    }
}
