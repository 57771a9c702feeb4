//! What is measured of each choice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_api::Usage;
use prometheus_client::metrics::histogram::Histogram;

use super::WorkerMetrics;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Stop,
    Length,
    Abort,
    Error,
}

impl Outcome {
    pub(super) const ALL: [Outcome; 4] = [Outcome::Stop, Outcome::Length, Outcome::Abort, Outcome::Error];

    pub(super) fn label(self) -> &'static str {
        match self {
            Outcome::Stop => "stop",
            Outcome::Length => "length",
            Outcome::Abort => "abort",
            Outcome::Error => "error",
        }
    }
}

pub(super) struct Histograms {
    pub(super) prompt_tokens: Histogram,
    pub(super) computed_tokens: Histogram,
    pub(super) generation_tokens: Histogram,
    pub(super) max_tokens: Histogram,
    pub(super) n: Histogram,
    pub(super) first_token: Histogram,
    pub(super) inter_token: Histogram,
    pub(super) per_token: Histogram,
    pub(super) end_to_end: Histogram,
    pub(super) queue: Histogram,
    pub(super) inference: Histogram,
    pub(super) prefill: Histogram,
    pub(super) decode: Histogram,
}

impl Histograms {
    pub(super) fn new(max_model_len: usize) -> Histograms {
        let counts = |most: usize| Histogram::new(ladder(0).take_while(|&bound| bound <= most as f64));
        let seconds = || Histogram::new(ladder(-3).take_while(|&bound| bound <= 1000.0));
        Histograms {
            prompt_tokens: counts(max_model_len),
            computed_tokens: counts(max_model_len),
            generation_tokens: counts(max_model_len),
            max_tokens: counts(max_model_len),
            n: counts(kvloom_api::limits::N),
            first_token: seconds(),
            inter_token: seconds(),
            per_token: seconds(),
            end_to_end: seconds(),
            queue: seconds(),
            inference: seconds(),
            prefill: seconds(),
            decode: seconds(),
        }
    }
}

/// 1, 2, 5, 10, 20, 50, ... times ten to the `first` power.
fn ladder(first: i32) -> impl Iterator<Item = f64> {
    (first..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
}

/// Follows one choice. If it is dropped before its end, the choice counts as aborted.
pub(crate) struct Timeline {
    metrics: Arc<WorkerMetrics>,
    arrived: Instant,
    /// Moves from submission to the start of the prefill once the engine reports the wait.
    scheduled: Instant,
    first_and_last_token: Option<(Instant, Instant)>,
    prompt_tokens: usize,
    generated: usize,
    ended: bool,
}

impl WorkerMetrics {
    pub(crate) fn track(
        self: &Arc<Self>,
        arrived: Instant,
        prompt_tokens: usize,
        max_tokens: usize,
        n: usize,
    ) -> Timeline {
        self.histograms.max_tokens.observe(max_tokens as f64);
        self.histograms.n.observe(n as f64);
        Timeline {
            metrics: self.clone(),
            arrived,
            scheduled: Instant::now(),
            first_and_last_token: None,
            prompt_tokens,
            generated: 0,
            ended: false,
        }
    }
}

impl Timeline {
    pub(crate) fn prefilled(&mut self, usage: Usage, queued: Duration) {
        let Usage { cached_tokens, recomputed_tokens, .. } = usage;
        self.metrics.repaired_tokens.inc_by(recomputed_tokens as u64);
        self.scheduled += queued;
        self.metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
        self.metrics.cached_tokens.inc_by(cached_tokens as u64);
        let histograms = &self.metrics.histograms;
        histograms.queue.observe(queued.as_secs_f64());
        histograms.prompt_tokens.observe(self.prompt_tokens as f64);
        histograms.computed_tokens.observe(self.prompt_tokens.saturating_sub(cached_tokens) as f64);
    }

    pub(crate) fn token(&mut self) {
        let (now, histograms) = (Instant::now(), &self.metrics.histograms);
        self.generated += 1;
        if let Some((_, last)) = &mut self.first_and_last_token {
            histograms.inter_token.observe((now - *last).as_secs_f64());
            *last = now;
        } else {
            histograms.first_token.observe((now - self.arrived).as_secs_f64());
            histograms.prefill.observe((now - self.scheduled).as_secs_f64());
            self.first_and_last_token = Some((now, now));
        }
    }

    /// Only the first call counts.
    pub(crate) fn end(&mut self, outcome: Outcome) {
        if std::mem::replace(&mut self.ended, true) {
            return;
        }
        self.metrics.outcomes[outcome as usize].inc();
        if let (Outcome::Stop | Outcome::Length, Some((first, last))) = (outcome, self.first_and_last_token) {
            let (histograms, decode) = (&self.metrics.histograms, (last - first).as_secs_f64());
            histograms.generation_tokens.observe(self.generated as f64);
            histograms.end_to_end.observe((last - self.arrived).as_secs_f64());
            histograms.inference.observe((last - self.scheduled).as_secs_f64());
            histograms.decode.observe(decode);
            if self.generated > 1 {
                histograms.per_token.observe(decode / (self.generated - 1) as f64);
            }
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.end(Outcome::Abort);
    }
}
