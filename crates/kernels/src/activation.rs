//! The curves that gate a feed-forward part, and the one that caps logits.

use std::f32::consts::LOG2_E;

use crate::Isa;
use crate::simd::{EXP2_COARSE, EXP2_FINE, Kernel, LANES, Simd, padded};

/// How a gate and the value that it gates make one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) × up`.
    Silu,
    /// `gelu(gate) × up`, in GELU's tanh form.
    Gelu,
    /// `gate × sigmoid(alpha × gate) × (up + 1)`, after holding `gate` below `limit` and `up` within ±`limit`.
    ClampedSwish { alpha: f32, limit: f32 },
}

impl Activation {
    #[inline(always)]
    pub(crate) fn gate<S: Simd>(self, s: S, gate: S::Vector, up: S::Vector) -> S::Vector {
        match self {
            Self::Silu => times_sigmoid(s, s.mul(gate, up), gate),
            Self::Gelu => s.mul(gelu(s, gate), up),
            Self::ClampedSwish { alpha, limit } => {
                let (gate, up) = (s.min(gate, s.splat(limit)), s.max(s.min(up, s.splat(limit)), s.splat(-limit)));
                times_sigmoid(s, s.mul(gate, s.add(up, s.splat(1.0))), s.mul(gate, s.splat(alpha)))
            }
        }
    }
}

/// `value × sigmoid(x)`.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(s: S, value: S::Vector, x: S::Vector) -> S::Vector {
    let decay = s.exp2(s.min(s.mul(x, s.splat(-LOG2_E)), s.splat(64.0)), EXP2_COARSE);
    s.div(value, s.add(decay, s.splat(1.0)))
}

/// `x × sigmoid(2√(2/π) × (x + 0.044715 x³))`, which is the tanh form rearranged.
#[inline(always)]
pub(crate) fn gelu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    const LINEAR: f32 = -1.595_769_2 * LOG2_E;
    let exponent = s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044_715 * LINEAR), s.splat(LINEAR)));
    s.div(x, s.add(s.exp2(s.min(exponent, s.splat(64.0)), EXP2_COARSE), s.splat(1.0)))
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

impl Isa {
    /// Replaces each of `logits` by `cap × tanh(logit ÷ cap)`.
    pub fn soft_cap(self, logits: &mut [f32], cap: f32) {
        self.run(SoftCap { logits, cap });
    }
}

struct SoftCap<'a> {
    logits: &'a mut [f32],
    cap: f32,
}

impl Kernel for SoftCap<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (whole, rest) = self.logits.as_chunks_mut::<LANES>();
        let mut last = padded(rest);
        for logits in whole.iter_mut().chain([&mut last]) {
            let exponent = s.min(s.mul(s.load(logits), s.splat(2.0 * LOG2_E / self.cap)), s.splat(64.0));
            let gap = s.div(s.splat(2.0 * self.cap), s.add(s.exp2(exponent, EXP2_FINE), s.splat(1.0)));
            s.store(logits, s.sub(s.splat(self.cap), gap));
        }
        rest.copy_from_slice(&last[..rest.len()]);
    }
}
