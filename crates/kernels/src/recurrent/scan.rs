//! The linear recurrences of Gated DeltaNet and Mamba-2.
//!
//! Each head keeps a matrix `S` of keys × values. A token decays it, adds `key ⊗ update`, and reads it with its query:
//!
//! | | update | decay | output |
//! |---|---|---|---|
//! | Gated DeltaNet | `rate × (value − key · decay × S)` | `exp(−speed × softplus(step))` | `query · S` |
//! | Mamba-2 | `softplus(step) × value` | the same | `query · S + skip × value` |
//!
//! The columns of `S` do not mix, so it is stored and updated in strips of [`LANES`] columns that fit the L1 cache.

use std::ops::Range;

use super::{Run, StateCache, row_count};
use crate::Cpu;
use crate::activation::{sigmoid, times_sigmoid};
use crate::norm::{RmsNorm, inverse_rms};
use crate::rows::{Operands, RowKernel, Rows, SharedRows};
use crate::simd::{Kernel, LANES, Simd, prefetch};

/// Tokens whose keys and queries stay in the L1 cache while all the strips of a head pass by.
const TOKEN_BLOCK: usize = 16;
/// A smaller decay counts as zero, which keeps denormals out of the state.
const LEAST_DECAY: f32 = 1e-20;
/// Added to the squared length of a key or query of Gated DeltaNet.
const LENGTH_EPSILON: f32 = 1e-6;
/// How far ahead of itself the first token of a run asks for the state, in floats.
const STATE_AHEAD: usize = 512;

/// A row holds, in this order: value heads, key heads, query heads, a gate for each value, a rate for each value head
/// and a step for each value head. Every head is padded with zeros to a multiple of [`LANES`].
#[derive(Clone, Copy, Debug)]
pub struct ScanShape {
    pub heads: usize,
    /// Consecutive value heads share a key and a query, unless `keys_in_turn`.
    pub key_heads: usize,
    /// Whether the value heads take the key heads in turn. Only Gated DeltaNet can.
    pub keys_in_turn: bool,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl ScanShape {
    fn key_width(&self) -> usize {
        self.key_dim.next_multiple_of(LANES)
    }

    fn value_width(&self) -> usize {
        self.value_dim.next_multiple_of(LANES)
    }

    /// The column after the values.
    fn keys(&self) -> usize {
        self.heads * self.value_width()
    }

    fn queries(&self) -> usize {
        self.keys() + self.key_heads * self.key_width()
    }

    fn gates(&self) -> usize {
        self.queries() + self.key_heads * self.key_width()
    }

    fn rates(&self) -> usize {
        self.gates() + self.keys()
    }

    /// The floats in its state: `[head][strip][key_dim][LANES]`.
    pub fn state_len(&self) -> usize {
        self.keys() * self.key_dim
    }
}

/// What differs between the recurrences.
pub enum ScanRule {
    /// Keys and queries have unit length. Each head's output is normalised and then gated.
    Delta { norm: RmsNorm },
    /// Rates are unused. The output is gated, and then normalised over the heads that share a key.
    Mamba {
        skip: Vec<f32>,
        step_limits: [f32; 2],
        /// With a gain for each value, padding included.
        norm: RmsNorm,
    },
}

pub struct Scan {
    pub shape: ScanShape,
    pub rule: ScanRule,
    /// For each head, how fast its state decays.
    pub speeds: Vec<f32>,
    pub step_biases: Vec<f32>,
}

impl Cpu {
    /// Runs each run's rows through the recurrence, whose state starts at float `offset` of a block, and makes `out`
    /// the gated outputs. The rows are overwritten.
    pub fn scan(
        &mut self,
        rows: &mut Rows,
        layer: &Scan,
        runs: &[Run],
        (states, offset): (&StateCache, usize),
        out: &mut Operands,
    ) {
        let (isa, shape, count) = (self.isa, layer.shape, row_count(runs));
        assert!(rows.columns() == shape.rates() + 2 * shape.heads && shape.heads.is_multiple_of(shape.key_heads));
        self.map_rows(rows, count, &Prepare(layer));
        let (shared, len) = (rows.share(count), shape.state_len() / shape.heads);
        self.pool.run(runs.len() * shape.heads, &|task| {
            let head = task % shape.heads;
            let step = |state: &mut [f32], tokens| isa.run(Head { layer, rows: shared, tokens, head, state });
            // SAFETY: no other task has this head of this run.
            unsafe { states.advance(&runs[task / shape.heads], offset + head * len..offset + (head + 1) * len, step) };
        });
        self.map_into(rows, count, &Finish(layer), shape.keys(), out);
    }
}

/// Leaves each head's rate and decay in place of its raw rate and step, and scales the keys and queries.
struct Prepare<'a>(&'a Scan);

impl RowKernel for Prepare<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, row: &mut [f32]) {
        let Scan { shape, rule, speeds, step_biases } = self.0;
        let (rates, steps) = row[shape.rates()..].split_at_mut(shape.heads);
        for head in 0..shape.heads {
            let raw = steps[head] + step_biases[head];
            let mut step = raw.max(0.0) + (-raw.abs()).exp().ln_1p();
            rates[head] = match rule {
                ScanRule::Delta { .. } => sigmoid(rates[head]),
                ScanRule::Mamba { step_limits: [least, most], .. } => {
                    step = step.max(*least).min(*most);
                    step
                }
            };
            let decay = (-speeds[head] * step).exp();
            steps[head] = if decay < LEAST_DECAY { 0.0 } else { decay };
        }
        if let ScanRule::Delta { .. } = rule {
            for (index, head) in row[shape.keys()..shape.gates()].chunks_mut(shape.key_width()).enumerate() {
                let length = if index < shape.key_heads { 1.0 } else { (shape.key_dim as f32).sqrt().recip() };
                let scale = length * inverse_rms(s, head, 1, LENGTH_EPSILON);
                head.iter_mut().for_each(|x| *x *= scale);
            }
        }
    }
}

/// Takes one head through some tokens, and leaves its outputs in place of its values.
struct Head<'a> {
    layer: &'a Scan,
    rows: SharedRows,
    tokens: Range<usize>,
    head: usize,
    state: &'a mut [f32],
}

/// What one token brings to one head.
struct Token<'a> {
    key: &'a [f32],
    query: &'a [f32],
    rate: f32,
    decay: f32,
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (shape, rows, head) = (self.layer.shape, self.rows, self.head);
        let key_head = if shape.keys_in_turn { head % shape.key_heads } else { head / (shape.heads / shape.key_heads) };
        let key = key_head * shape.key_width();
        let token = |row| {
            // SAFETY: during the scan, only values are written.
            let rest = unsafe { rows.read(row, shape.keys()..shape.rates() + 2 * shape.heads) };
            let (queries, rates) = (shape.queries() - shape.keys(), shape.rates() - shape.keys());
            let (key, query) = (&rest[key..][..shape.key_dim], &rest[queries + key..][..shape.key_dim]);
            Token { key, query, rate: rest[rates + head], decay: rest[rates + shape.heads + head] }
        };
        for first in self.tokens.clone().step_by(TOKEN_BLOCK) {
            let last = self.tokens.end.min(first + TOKEN_BLOCK) - 1;
            for (index, strip) in self.state.as_chunks_mut().0.chunks_mut(shape.key_dim).enumerate() {
                let column = head * shape.value_width() + index * LANES;
                let mut recalled = match self.layer.rule {
                    ScanRule::Delta { .. } => recall(s, strip, token(first).key),
                    ScanRule::Mamba { .. } => s.splat(0.0),
                };
                for row in first..last + 1 {
                    // SAFETY: this task alone has this head's values in these rows.
                    let value = &mut unsafe { rows.part(row, column..column + LANES) }.as_chunks_mut().0[0];
                    let (own, output) = (token(row), s.load(value));
                    let output = match &self.layer.rule {
                        ScanRule::Delta { .. } => {
                            let update = s.mul(s.sub(output, s.mul(recalled, s.splat(own.decay))), s.splat(own.rate));
                            let [output, next] = write::<S, true>(s, strip, &own, update, token(last.min(row + 1)).key);
                            recalled = next;
                            output
                        }
                        ScanRule::Mamba { skip, .. } => {
                            let [read, _] =
                                write::<S, false>(s, strip, &own, s.mul(output, s.splat(own.rate)), own.key);
                            s.mul_add(output, s.splat(skip[head]), read)
                        }
                    };
                    s.store(value, output);
                }
            }
        }
    }
}

/// `key · strip`, summed in the same order as in [`write`].
#[inline(always)]
fn recall<S: Simd>(s: S, strip: &[[f32; LANES]], key: &[f32]) -> S::Vector {
    let mut sum = s.splat(0.0);
    for (line, &key) in strip.iter().zip(key) {
        prefetch(line.as_ptr().wrapping_add(STATE_AHEAD).cast());
        sum = s.mul_add(s.load(line), s.splat(key), sum);
    }
    sum
}

/// Decays the strip and adds `key ⊗ update`. Returns `query · strip`, and if `RECALL` also `next_key · strip`, which
/// spares the next token a pass over it.
#[inline(always)]
fn write<S: Simd, const RECALL: bool>(
    s: S,
    strip: &mut [[f32; LANES]],
    token: &Token<'_>,
    update: S::Vector,
    next_key: &[f32],
) -> [S::Vector; 2] {
    let (decay, mut read, mut recalled) = (s.splat(token.decay), s.splat(0.0), s.splat(0.0));
    for ((line, &next_key), (&key, &query)) in strip.iter_mut().zip(next_key).zip(token.key.iter().zip(token.query)) {
        let new = s.mul_add(update, s.splat(key), s.mul(s.load(line), decay));
        s.store(line, new);
        read = s.mul_add(new, s.splat(query), read);
        if RECALL {
            recalled = s.mul_add(new, s.splat(next_key), recalled);
        } else {
            prefetch(line.as_ptr().wrapping_add(STATE_AHEAD).cast());
        }
    }
    [read, recalled]
}

/// Gates and normalises the outputs.
struct Finish<'a>(&'a Scan);

impl RowKernel for Finish<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, _: usize, row: &mut [f32]) {
        let (shape, rule) = (self.0.shape, &self.0.rule);
        let (outputs, gates) = row.split_at_mut(shape.gates());
        let outputs = &mut outputs[..shape.keys()];
        if let ScanRule::Delta { norm } = rule {
            for head in outputs.chunks_mut(shape.value_width()) {
                norm.apply(s, head);
            }
        }
        for (output, gate) in outputs.as_chunks_mut().0.iter_mut().zip(gates.as_chunks().0) {
            s.store(output, times_sigmoid(s, s.mul(s.load(gate), s.load(output)), s.load(gate)));
        }
        if let ScanRule::Mamba { norm, .. } = rule {
            let (width, count) = (shape.keys() / shape.key_heads, shape.heads / shape.key_heads * shape.value_dim);
            for (group, gain) in outputs.chunks_mut(width).zip(norm.gain.chunks(width)) {
                let scale = inverse_rms(s, group, count, norm.epsilon);
                group.iter_mut().zip(gain).for_each(|(x, gain)| *x *= scale * gain);
            }
        }
    }
}
