//! A causal convolution of each channel over the last few tokens.

use std::ops::Range;

use super::{Run, StateCache, row_count};
use crate::Cpu;
use crate::activation::times_sigmoid;
use crate::rows::{Rows, SharedRows};
use crate::simd::{Kernel, LANES, Simd};

/// Strips of [`LANES`] channels in a task.
const TASK_STRIPS: usize = 64;

/// What surrounds a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvolutionOutput {
    /// SiLU follows it.
    Silu,
    /// A row has two more values for each channel: first all those that multiply the input, then all those that
    /// multiply the output.
    Gated,
}

/// Its state is the inputs of the last `taps − 1` tokens, as `[strip][token][LANES]`.
pub struct Convolution {
    /// For each strip of channels, its bias and then its taps, the oldest token's first.
    weights: Vec<[f32; LANES]>,
    taps: usize,
    output: ConvolutionOutput,
}

impl Convolution {
    /// `weights` is `[channel][tap]`, and the channels are a multiple of [`LANES`].
    pub fn new(weights: &[f32], bias: &[f32], output: ConvolutionOutput) -> Self {
        let taps = weights.len() / bias.len();
        assert!(bias.len().is_multiple_of(LANES) && taps > 0 && weights.len() == taps * bias.len());
        let strips = bias.as_chunks().0.iter().zip(weights.chunks(taps * LANES)).flat_map(|(&bias, weights)| {
            let tap = move |tap| std::array::from_fn(|lane| weights[lane * taps + tap]);
            [bias].into_iter().chain((0..taps).map(tap))
        });
        Self { weights: strips.collect(), taps, output }
    }

    pub fn channels(&self) -> usize {
        self.weights.len() / (self.taps + 1) * LANES
    }

    /// The floats in its state.
    pub fn state_len(&self) -> usize {
        self.channels() * (self.taps - 1)
    }
}

impl Cpu {
    /// Convolves the first columns of each run's rows in place. Its state starts at float `offset` of a block.
    pub fn convolve(
        &mut self,
        rows: &mut Rows,
        layer: &Convolution,
        runs: &[Run],
        (states, offset): (&StateCache, usize),
    ) {
        let (isa, rows, all) = (self.isa, rows.share(row_count(runs)), layer.channels() / LANES);
        let (per_run, history) = (all.div_ceil(TASK_STRIPS), (layer.taps - 1) * LANES);
        self.pool.run(runs.len() * per_run, &|task| {
            let strips = task % per_run * TASK_STRIPS..all.min((task % per_run + 1) * TASK_STRIPS);
            let part = offset + strips.start * history..offset + strips.end * history;
            let step = |state: &mut [f32], tokens| isa.run(Task { layer, rows, tokens, strips: strips.clone(), state });
            // SAFETY: no other task has these channels of this run.
            unsafe { states.advance(&runs[task / per_run], part, step) };
        });
    }
}

struct Task<'a> {
    layer: &'a Convolution,
    rows: SharedRows,
    tokens: Range<usize>,
    strips: Range<usize>,
    state: &'a mut [f32],
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Convolution { weights, taps, output } = self.layer;
        let (state, channels) = (self.state.as_chunks_mut::<LANES>().0, self.layer.channels());
        let columns =
            |part: usize| part * channels + self.strips.start * LANES..part * channels + self.strips.end * LANES;
        for row in self.tokens {
            // SAFETY: this task alone has these channels of these rows, and nothing writes the gates.
            let (values, gates) = unsafe {
                let gates = (*output == ConvolutionOutput::Gated)
                    .then(|| [1, 2].map(|part| self.rows.read(row, columns(part)).as_chunks::<LANES>().0));
                (self.rows.part(row, columns(0)).as_chunks_mut::<LANES>().0, gates)
            };
            for (strip, values) in values.iter_mut().enumerate() {
                let weights = &weights[(self.strips.start + strip) * (taps + 1)..][..taps + 1];
                let mut input = s.load(values);
                if let Some([before, _]) = gates {
                    input = s.mul(input, s.load(&before[strip]));
                }
                let mut sum = s.mul_add(input, s.load(&weights[*taps]), s.load(&weights[0]));
                for (stored, tap) in state[strip * (taps - 1)..][..taps - 1].iter_mut().zip(&weights[1..*taps]).rev() {
                    let older = s.load(stored);
                    s.store(stored, input);
                    (sum, input) = (s.mul_add(older, s.load(tap), sum), older);
                }
                match gates {
                    Some([_, after]) => s.store(values, s.mul(sum, s.load(&after[strip]))),
                    None => s.store(values, times_sigmoid(s, sum, sum)),
                }
            }
        }
    }
}
