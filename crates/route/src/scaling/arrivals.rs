//! The rate at which requests arrive, and its trend, from a line fitted to their times.

use crate::Seconds;

/// The time constant of the weights in the fit.
const MEMORY: Seconds = 100.0;
/// That of a plain mean, which shows a jump long before the fit does.
const SHORT_MEMORY: Seconds = 20.0;
/// The fit is kept within this many standard errors of that mean.
const CHANCE: f64 = 3.0;
/// After a silence this long the fit starts afresh, as in a standby that has become the leader.
const SILENCE: Seconds = 3.0 * MEMORY;
/// The rate of a burst that has just begun is taken over at least this time.
const MIN_WATCHED: Seconds = 5.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Arrivals {
    /// When the first request after the last silence came, and when the latest did.
    span: Option<(Seconds, Seconds)>,
    /// Sums over arrivals, as of the latest: of `weight`, of `weight × age`, and of the short memory's weight.
    weight: f64,
    age: Seconds,
    short_weight: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rate {
    /// Requests a second, now.
    pub level: f64,
    /// What the level gains in a second, as far as chance does not explain it.
    pub trend: f64,
    /// For how long requests have been arriving. `None` in a silence.
    pub watched: Option<Seconds>,
}

impl Arrivals {
    /// A negative `count` takes back arrivals that were counted a moment ago.
    pub(super) fn add(&mut self, now: Seconds, count: f64) {
        if count != 0.0 {
            *self = self.faded(now);
            self.span = Some((self.span.map_or(now, |(first, _)| first), now));
            self.weight += count;
            self.short_weight += count;
        }
    }

    /// Requests a second, roughly, as of the latest.
    pub(super) fn recent(&self) -> f64 {
        self.short_weight / SHORT_MEMORY
    }

    pub(super) fn rate(&self, now: Seconds) -> Rate {
        let Self { span: Some((first, _)), weight, age, short_weight } = self.faded(now) else {
            return Rate::default();
        };
        let watched = (now - first).max(MIN_WATCHED);
        // The integrals of weight, weight × age and weight × age² over the time watched.
        let left = (-watched / MEMORY).exp();
        let m0 = MEMORY * (1.0 - left);
        let m1 = MEMORY * (m0 - watched * left);
        let m2 = MEMORY * (2.0 * m1 - watched * watched * left);
        let (mean, mean_age, spread) = (weight.max(0.0) / m0, m1 / m0, m2 - m1 * m1 / m0);
        let slope = (weight * mean_age - age) / spread;
        let trend = slope.powi(3) / (slope * slope + mean / spread).max(f64::MIN_POSITIVE);

        let short_time = SHORT_MEMORY * (1.0 - (-watched / SHORT_MEMORY).exp());
        let short_mean = short_weight.max(0.0) / short_time;
        let fitted = (mean + trend * mean_age).max(0.0);
        let error = CHANCE * (fitted.max(short_mean) / (2.0 * short_time)).sqrt();
        Rate { level: fitted.max(short_mean - error).min(short_mean + error), trend, watched: Some(now - first) }
    }

    fn faded(self, now: Seconds) -> Self {
        let Some(passed) = self.span.map(|(_, latest)| now - latest).filter(|&passed| passed < SILENCE) else {
            return Self::default();
        };
        let left = (-passed / MEMORY).exp();
        Self {
            span: self.span,
            weight: self.weight * left,
            age: (self.age + self.weight * passed) * left,
            short_weight: self.short_weight * (-passed / SHORT_MEMORY).exp(),
        }
    }
}
