//! The order in which sequences get seats, blocks and a step's tokens.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::sequence::Sequence;

/// A sequence that more urgent ones have kept from running for this long is raised to their priority. At most one is
/// raised in any such time, so that priority still counts in a long queue.
const PATIENCE: Duration = Duration::from_secs(10);

/// All of an engine's sequences, running or waiting.
#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) sequences: Vec<Sequence>,
    arrivals: u64,
    last_raise: Option<Instant>,
}

impl Queue {
    /// Adds the sequences of one request.
    pub(crate) fn add(&mut self, sequences: impl IntoIterator<Item = Sequence>) {
        let request = self.arrivals;
        for mut sequence in sequences {
            (sequence.request, sequence.rank.arrival) = (request, self.arrivals);
            self.arrivals += 1;
            self.sequences.push(sequence);
        }
    }

    /// Brings the ranks up to date, and the sequences into their order.
    pub(crate) fn sort(&mut self, now: Instant) {
        self.raise_starved(now);
        let mut counts = HashMap::new();
        for seated in [true, false] {
            for sequence in self.sequences.iter_mut().filter(|sequence| sequence.is_seated() == seated) {
                let count = counts.entry(sequence.request).or_default();
                sequence.rank.siblings_ahead = std::mem::replace(count, *count + 1);
            }
        }
        self.sequences.sort_by_key(|sequence| sequence.rank);
    }

    fn raise_starved(&mut self, now: Instant) {
        let is_long_ago = |time: Instant| now.saturating_duration_since(time) >= PATIENCE;
        let Some(best) = self.sequences.iter().map(|sequence| sequence.requested_priority).min() else { return };
        // Waiting behind equals is no starvation.
        let unhindered = self.sequences.iter_mut().filter(|sequence| sequence.rank.priority <= best);
        unhindered.for_each(|sequence| sequence.passed_over_since = now);
        let starved = self.sequences.iter_mut().filter(|sequence| is_long_ago(sequence.passed_over_since));
        if self.last_raise.is_none_or(is_long_ago)
            && let Some(oldest) = starved.min_by_key(|sequence| sequence.rank.arrival)
        {
            (oldest.rank.priority, self.last_raise) = (best, Some(now));
        }
    }
}
