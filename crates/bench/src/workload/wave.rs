//! Load that rises and falls.

use std::f64::consts::TAU;

use anyhow::ensure;
use kvloom_route::Seconds;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Session, Workload};

/// The share of a workload's users who are active follows a cosine: from `1 / swing` at the start, to all of them after
/// half of a `period`, and back.
#[derive(Clone, Copy, Debug)]
pub struct Wave {
    /// At least 1.
    pub swing: f64,
    pub period: Seconds,
}

impl Wave {
    /// The first moment from `time` on at which a user is active, who is so whenever the share is above `threshold`.
    pub(super) fn next_active(self, threshold: f64, time: Seconds) -> Seconds {
        let trough = self.swing.recip();
        if threshold <= trough {
            return time;
        }
        let rises = (1.0 - 2.0 * (threshold - trough) / (1.0 - trough)).acos() / TAU;
        // The next fall is that of this period.
        let period = (time / self.period + rises).floor();
        time.max((period + rises) * self.period)
    }
}

impl Workload {
    /// Leaves out the sessions that start while their users are not active, so a conversation mostly stays whole.
    pub fn in_waves(mut self, wave: Wave, seed: u64) -> anyhow::Result<Self> {
        ensure!(self.concurrency.is_none(), "--swing cannot be used with --concurrency, except on agent sessions");
        let threshold = |session: &Session| {
            xxh3_64_with_seed(&session.conversation.to_le_bytes(), session.salt ^ seed) as f64 / u64::MAX as f64
        };
        self.sessions.retain(|session| wave.next_active(threshold(session), session.start) == session.start);
        ensure!(!self.sessions.is_empty(), "--swing leaves no request");
        Ok(self)
    }
}
