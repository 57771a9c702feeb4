//! What an endpoint's cache is worth: the tokens of the conversations that it served last, each counted for less the
//! longer it has been silent. Prefixes that several conversations share do not count, since others hold them too.

use crate::{EndpointId, Seconds, Tokens};

/// A conversation's worth halves in this time.
const HALF_LIFE: Seconds = 120.0;

/// One conversation's part in the worth of a cache.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stake {
    pub endpoint: EndpointId,
    pub tokens: Tokens,
    pub since: Seconds,
}

impl Stake {
    fn at(self, now: Seconds) -> f64 {
        Worth { tokens: self.tokens as f64, as_of: self.since }.at(now)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Worth {
    tokens: f64,
    as_of: Seconds,
}

impl Worth {
    pub(crate) fn at(self, now: Seconds) -> f64 {
        self.tokens * ((self.as_of - now).min(0.0) / HALF_LIFE).exp2()
    }

    pub(super) fn add(&mut self, now: Seconds, stake: Stake) {
        *self = Self { tokens: self.at(now) + stake.at(now), as_of: now };
    }

    pub(super) fn remove(&mut self, now: Seconds, stake: Stake) {
        *self = Self { tokens: (self.at(now) - stake.at(now)).max(0.0), as_of: now };
    }
}
