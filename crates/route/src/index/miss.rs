//! Why a request's tokens were not cached where it ran.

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
}

impl MissReason {
    pub const ALL: [Self; 5] = [Self::New, Self::Rewritten, Self::Evicted, Self::RoutedAway, Self::StaleIndex];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A prompt cut into stretches, by why each was missed. The fields are where the stretches end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Miss {
    cached: Tokens,
    expected: Tokens,
    held_anywhere: Tokens,
    seen_anywhere: Tokens,
    total: Tokens,
    /// Whether the prompt leaves its own conversation at `seen_anywhere`.
    rewritten: bool,
}

impl Miss {
    /// `fleet` includes `chosen`.
    pub(crate) fn predict(chosen: PrefixMatch, fleet: impl Iterator<Item = PrefixMatch>) -> Self {
        let mut miss =
            Self { cached: chosen.matched, expected: chosen.matched, total: chosen.total, ..Self::default() };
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
            MissReason::StaleIndex => (0, self.expected),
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

    /// The reason for the most tokens, unless all were cached.
    pub fn reason(self) -> Option<MissReason> {
        MissReason::ALL.into_iter().filter(|&reason| self.tokens(reason) > 0).max_by_key(|&reason| self.tokens(reason))
    }
}
