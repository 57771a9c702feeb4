//! The circuit breaker for an endpoint that keeps failing requests although it passes its health checks.

use crate::Seconds;

const STRIKES: u32 = 3;
const FIRST_REST: Seconds = 1.0;
const LONGEST_REST: Seconds = 30.0;

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// The failures since the last success.
    failures: u32,
    pub resting_until: Option<Seconds>,
}

impl Breaker {
    pub(crate) fn is_open(&self, now: Seconds) -> bool {
        self.resting_until.is_some_and(|end| now < end)
    }

    /// After a rest, one failure starts the next, which is twice as long.
    /// Returns whether the failure counted, which one during a rest does not.
    pub(crate) fn failed(&mut self, now: Seconds) -> bool {
        let counts = !self.is_open(now);
        if counts {
            self.failures = self.failures.saturating_add(1);
            if let Some(rests) = self.failures.checked_sub(STRIKES) {
                self.resting_until = Some(now + LONGEST_REST.min(FIRST_REST * f64::from(rests).exp2()));
            }
        }
        counts
    }

    /// Takes back failures that have turned out not to be the endpoint's fault.
    pub(crate) fn withdraw(&mut self, failures: u32) {
        if failures > 0 {
            *self = Self { failures: self.failures.saturating_sub(failures), resting_until: None };
        }
    }

    pub(crate) fn succeeded(&mut self) {
        *self = Self::default();
    }
}
