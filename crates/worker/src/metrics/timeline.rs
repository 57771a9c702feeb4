//! What is measured of each choice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvloom_api::Usage;
use kvloom_trace::Parent;

use super::series::{Outcome, WorkerMetrics};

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
    /// Set if its wait, its prefill and its decoding become spans.
    trace: Option<Parent>,
    cached_tokens: usize,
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
            trace: None,
            cached_tokens: 0,
        }
    }
}

impl Timeline {
    pub(crate) fn traced(mut self, trace: Option<Parent>) -> Self {
        self.trace = trace;
        self
    }

    fn record_spans(&self, trace: Parent) {
        let Some((first, last)) = self.first_and_last_token else { return };
        let prompt = [
            ("gen_ai.usage.input_tokens", self.prompt_tokens),
            ("gen_ai.usage.cache_read.input_tokens", self.cached_tokens),
        ];
        trace.record("engine.prefill", self.scheduled..first, &prompt);
        if self.generated > 1 {
            trace.record("engine.decode", first..last, &[("gen_ai.usage.output_tokens", self.generated)]);
        }
    }

    pub(crate) fn prefilled(&mut self, usage: Usage, queued: Duration) {
        let Usage { cached_tokens, recomputed_tokens, .. } = usage;
        self.metrics.repaired_tokens.inc_by(recomputed_tokens as u64);
        self.trace.inspect(|trace| trace.record("engine.queue", self.scheduled..self.scheduled + queued, &[]));
        self.scheduled += queued;
        self.cached_tokens = cached_tokens;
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
        self.trace.inspect(|&trace| self.record_spans(trace));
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
