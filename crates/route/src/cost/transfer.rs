//! How fast an endpoint fetches KV from its slower tier and from its peers, and whether its pulls arrive.
//!
//! A kvloom engine counts the tokens and the seconds of both in its metrics. For any other worker, the time is what is
//! left of a first token's once the prefill is accounted for.

use crate::{PrefixMatch, Seconds, Tokens};

/// Until a transfer has been timed, it is taken to need this share of the time that computing its tokens would.
const GUESSED_SHARE: f64 = 1.0 / 8.0;
/// A guess counts for as much as a timing of so many tokens.
const GUESS_TOKENS: f64 = 256.0;
/// About how many timings a rate remembers, and how many pulls the share of those that arrive.
const RATE_MEMORY: f64 = 8.0;
const DELIVERY_MEMORY: f64 = 4.0;
/// One timing counts as at most this many times slower than the rate, so that a frozen peer does not end all pulls.
const MAX_SURPRISE: f64 = 4.0;
/// A pull that is thought not to pay is made all the same, once this many times its tokens have been recomputed.
const PROBE_INTERVAL: Tokens = 16;
/// The weight that older timings keep when a probe is made.
const BEFORE_PROBE: f64 = 0.25;
/// The scheduler's count of tokens is an estimate, so a pull that brings this share of them has brought all.
const WHOLE_SHARE: f64 = 0.75;

/// Tokens of KV that were moved, and the time that this took.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transferred {
    pub tokens: f64,
    pub seconds: Seconds,
}

/// A worker's counters, since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TransferTotals {
    /// From other workers.
    pub pulled: Transferred,
    /// From its slower tier.
    pub loaded: Transferred,
}

impl Transferred {
    /// The time for one token. With few tokens timed, it is near `guess`.
    fn per_token(self, guess: Seconds) -> Seconds {
        (self.seconds + GUESS_TOKENS * guess) / (self.tokens + GUESS_TOKENS)
    }

    fn rate(self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.tokens / self.seconds)
    }

    fn plus(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, seconds: self.seconds + other.seconds }
    }

    fn times(self, factor: f64) -> Self {
        Self { tokens: factor * self.tokens, seconds: factor * self.seconds }
    }

    /// Adds a timing to these fading sums.
    fn observe(&mut self, mut timing: Self) {
        if timing.tokens > 0.0 && timing.seconds >= 0.0 && (timing.tokens + timing.seconds).is_finite() {
            if let Some(rate) = self.rate().filter(|_| self.tokens >= GUESS_TOKENS) {
                timing.seconds = timing.seconds.min(MAX_SURPRISE * timing.tokens / rate);
            }
            *self = self.times(1.0 - 1.0 / RATE_MEMORY).plus(timing);
        }
    }
}

/// The time to fetch one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FetchSpeed {
    pub pull: Seconds,
    pub load: Seconds,
}

impl FetchSpeed {
    /// That of some endpoints together. `prefill` is their time to compute a token.
    pub(crate) fn typical<'a>(models: impl Iterator<Item = &'a TransferModel>, prefill: Seconds) -> Self {
        let add = |sum: TransferTotals, TransferModel { timed, .. }: &TransferModel| TransferTotals {
            pulled: sum.pulled.plus(timed.pulled),
            loaded: sum.loaded.plus(timed.loaded),
        };
        Self::guess(prefill).corrected(models.fold(TransferTotals::default(), add))
    }

    pub(crate) fn guess(prefill: Seconds) -> Self {
        Self { pull: GUESSED_SHARE * prefill, load: GUESSED_SHARE * prefill }
    }

    /// The time for all that an endpoint fetches of a prompt.
    pub(crate) fn time(self, prefix: PrefixMatch) -> Seconds {
        self.pull * prefix.pulled as f64 + self.load * prefix.offloaded as f64
    }

    fn corrected(self, timed: TransferTotals) -> Self {
        Self { pull: timed.pulled.per_token(self.pull), load: timed.loaded.per_token(self.load) }
    }
}

#[derive(Debug)]
pub(crate) struct TransferModel {
    /// Fading sums over timings, in the scheduler's tokens.
    timed: TransferTotals,
    /// The worker's counters at their last reading. `None` if it has none.
    counters: Option<TransferTotals>,
    /// The share of the tokens that it is told to pull that arrive.
    pub delivery: f64,
    /// The tokens that its open legs were told to pull, and those of served legs whose usage did not say if they came.
    open: Tokens,
    unconfirmed: Tokens,
    /// The tokens that the counters show, and that no served leg has been credited with.
    credit: f64,
    /// The tokens that it has recomputed since its last pull, though a peer had them.
    declined: Tokens,
    /// When the pulls from it, and those to it, should be over.
    pub sending_until: Seconds,
    pub receiving_until: Seconds,
}

impl Default for TransferModel {
    fn default() -> Self {
        Self {
            timed: TransferTotals::default(),
            counters: None,
            delivery: 1.0,
            open: 0,
            unconfirmed: 0,
            credit: 0.0,
            declined: 0,
            sending_until: Seconds::NEG_INFINITY,
            receiving_until: Seconds::NEG_INFINITY,
        }
    }
}

impl TransferModel {
    /// Its own speed, or as far as that has not been timed, the `usual` one.
    pub(crate) fn speed(&self, usual: FetchSpeed) -> FetchSpeed {
        usual.corrected(self.timed)
    }

    /// Tokens pulled and tokens loaded in a second, once they have been timed.
    pub(crate) fn rates(&self) -> [Option<f64>; 2] {
        [self.timed.pulled.rate(), self.timed.loaded.rate()]
    }

    pub(crate) fn has_counters(&self) -> bool {
        self.counters.is_some()
    }

    /// Takes in a reading of the worker's counters. `ratio` is its tokens for each of the scheduler's.
    pub(crate) fn read(&mut self, totals: TransferTotals, ratio: f64) {
        // The first reading counts in full, so a router that has just started knows the rates.
        let last = self.counters.replace(totals).unwrap_or_default();
        let since = |now: Transferred, then: Transferred| {
            let new = if now.tokens < then.tokens { now } else { now.plus(then.times(-1.0)) };
            Transferred { tokens: new.tokens / ratio, ..new }
        };
        let pulled = since(totals.pulled, last.pulled);
        self.timed.pulled.observe(pulled);
        self.timed.loaded.observe(since(totals.loaded, last.loaded));
        self.credit += pulled.tokens.max(0.0);
        let asked = std::mem::take(&mut self.unconfirmed) as f64;
        if asked > 0.0 {
            self.delivered(self.credit / asked);
        }
        self.credit = (self.credit - asked).clamp(0.0, self.open as f64);
    }

    /// Learns from a first token that the leg's fetches took at least the first of `bounds`, and at most the second.
    pub(crate) fn infer(&mut self, prefix: PrefixMatch, expected: Seconds, bounds: [Seconds; 2]) {
        let seconds = expected.max(bounds[0]).min(bounds[1]).max(0.0);
        let timed = if prefix.pulled >= prefix.offloaded { &mut self.timed.pulled } else { &mut self.timed.loaded };
        timed.observe(Transferred { tokens: prefix.fetched() as f64, seconds });
    }

    pub(crate) fn is_probe_due(&self, tokens: Tokens) -> bool {
        self.declined >= PROBE_INTERVAL * tokens
    }

    /// A leg computes so many tokens that it could have pulled.
    pub(crate) fn decline(&mut self, tokens: Tokens) {
        self.declined += tokens;
    }

    /// A pull is made only to see whether pulls have become worth it.
    pub(crate) fn probe(&mut self) {
        self.timed.pulled = self.timed.pulled.times(BEFORE_PROBE);
    }

    /// A leg was told to pull so many tokens. [`Self::close_pull`] follows.
    pub(crate) fn open_pull(&mut self, tokens: Tokens) {
        (self.open, self.declined) = (self.open + tokens, 0);
    }

    pub(crate) fn close_pull(&mut self, tokens: Tokens) {
        self.open -= tokens;
    }

    /// A leg that was told to pull `asked` tokens has been served. `arrived` is what its usage says of them.
    pub(crate) fn confirm_pull(&mut self, asked: Tokens, arrived: Option<Tokens>) {
        match arrived {
            Some(arrived) => self.delivered(arrived as f64 / asked as f64),
            None if self.has_counters() => self.unconfirmed += asked,
            None => {}
        }
    }

    fn delivered(&mut self, share: f64) {
        self.delivery += ((share / WHOLE_SHARE).min(1.0) - self.delivery) / DELIVERY_MEMORY;
    }
}
