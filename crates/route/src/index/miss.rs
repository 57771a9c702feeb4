//! Why a request's tokens were not in the memory of the worker that ran it.

use strum::IntoStaticStr;

use crate::{PrefixMatch, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum MissReason {
    /// No worker is known to have seen them.
    New,
    /// They follow a change in the history of a conversation that a worker has seen.
    Rewritten,
    /// A worker had them, and has dropped them since.
    Evicted,
    /// Another worker holds them.
    RoutedAway,
    /// The index said that this worker held them, and the worker says otherwise.
    StaleIndex,
    /// They were to be pulled from another worker, and did not come.
    PullFailed,
    /// They came from another worker, and were not computed.
    Pulled,
    /// They came from this worker's slower tier, and were not computed.
    Loaded,
}

impl MissReason {
    /// The reasons for tokens that the worker had to compute.
    pub const COMPUTED: [Self; 6] =
        [Self::New, Self::Rewritten, Self::Evicted, Self::RoutedAway, Self::StaleIndex, Self::PullFailed];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A prompt cut into stretches, by why each was missed. The fields are where the stretches end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Miss {
    cached: Tokens,
    in_memory: Tokens,
    /// In any of the worker's own tiers.
    local: Tokens,
    expected: Tokens,
    held_anywhere: Tokens,
    seen_anywhere: Tokens,
    total: Tokens,
    /// Whether the prompt leaves its own conversation at `seen_anywhere`.
    rewritten: bool,
}

impl Miss {
    /// `fleet` includes the endpoint that was `chosen`.
    pub(crate) fn predict(chosen: PrefixMatch, fleet: impl Iterator<Item = PrefixMatch>) -> Self {
        let PrefixMatch { matched, pulled, total, .. } = chosen;
        let mut miss = Self {
            cached: matched,
            in_memory: matched - chosen.fetched(),
            local: matched - pulled,
            expected: matched,
            held_anywhere: matched,
            seen_anywhere: if pulled > 0 { matched } else { 0 },
            total,
            rewritten: pulled > 0 && chosen.rewritten,
        };
        for prefix in fleet {
            miss.held_anywhere = miss.held_anywhere.max(prefix.matched);
            if prefix.matched + prefix.evicted > miss.seen_anywhere {
                (miss.seen_anywhere, miss.rewritten) = (prefix.matched + prefix.evicted, prefix.rewritten);
            }
        }
        miss
    }

    pub(crate) fn confirmed(self, cached: Tokens) -> Self {
        Self { cached, ..self }
    }

    pub fn tokens(self, reason: MissReason) -> Tokens {
        let (start, end) = match reason {
            MissReason::Loaded => return self.local.min(self.cached).saturating_sub(self.in_memory),
            MissReason::Pulled => return self.expected.min(self.cached).saturating_sub(self.local),
            MissReason::StaleIndex => (0, self.local),
            MissReason::PullFailed => (self.local, self.expected),
            MissReason::RoutedAway => (self.expected, self.held_anywhere),
            MissReason::Evicted => (self.held_anywhere, self.seen_anywhere),
            MissReason::Rewritten if self.rewritten => (self.seen_anywhere, self.total),
            MissReason::New if !self.rewritten => (self.seen_anywhere, self.total),
            MissReason::Rewritten | MissReason::New => return 0,
        };
        end.saturating_sub(start.max(self.cached))
    }

    /// The name of [`Self::reason`], or `none`.
    pub fn name(self) -> &'static str {
        self.reason().map_or("none", MissReason::name)
    }

    /// A pull or a load if there was one, or else the reason for the most tokens. `None` if all were in memory.
    pub fn reason(self) -> Option<MissReason> {
        self.largest(&[MissReason::PullFailed, MissReason::Pulled])
            .or_else(|| self.largest(&[MissReason::Loaded]))
            .or_else(|| self.largest(&MissReason::COMPUTED))
    }

    /// The one of `reasons` that accounts for the most tokens, if any does.
    pub fn largest(self, reasons: &[MissReason]) -> Option<MissReason> {
        reasons.iter().copied().filter(|&reason| self.tokens(reason) > 0).max_by_key(|&reason| self.tokens(reason))
    }
}
