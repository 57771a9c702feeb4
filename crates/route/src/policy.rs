//! What each endpoint would cost a request, in tokens of prefill. The cheapest wins.

use std::fmt;
use std::str::FromStr;

use crate::{Load, PrefixMatch, PromptKind, Tokens};

/// New prefill also delays the requests that come after it, so it weighs more than waiting does.
const OWN_PREFILL_WEIGHT: u64 = 4;
/// Times the square of a worker's lead in requests: a small lead barely counts, a large one outweighs any cache.
const CROWDING: Tokens = 16;
/// The price of taking a conversation from its worker, which also holds the reply that the index never saw.
/// Without it, short conversations would wander at every ripple of load.
const MOVING: Tokens = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Weighs what each worker has cached against what it has to do.
    #[default]
    Cost,
    /// Takes the workers in turn.
    RoundRobin,
}

/// Everything that a policy may know of one endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub prefix: PrefixMatch,
    pub load: Load,
}

impl Policy {
    pub const ALL: [Self; 2] = [Self::Cost, Self::RoundRobin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::RoundRobin => "round-robin",
        }
    }

    /// Whether the prompt can affect the choice. If not, a caller need not read the request.
    pub fn reads_prompts(self) -> bool {
        match self {
            Self::Cost => true,
            Self::RoundRobin => false,
        }
    }

    pub(crate) fn costs(self, kind: PromptKind, candidates: &[Candidate]) -> Vec<Tokens> {
        match self {
            Self::Cost => {
                let affinity = Affinity::of(kind, candidates);
                let fewest = candidates.iter().map(|candidate| candidate.load.requests).min().unwrap_or(0);
                let cost = |Candidate { prefix, load }: &Candidate| {
                    load.queued_prefill + affinity.price(*prefix) + CROWDING * (load.requests - fewest).pow(2)
                };
                candidates.iter().map(cost).collect()
            }
            Self::RoundRobin => vec![0; candidates.len()],
        }
    }
}

/// What the fleet's longest match says about a request.
#[derive(Clone, Copy)]
enum Affinity {
    /// It continues an earlier prompt, of which the fleet holds this many tokens.
    Continuation(Tokens),
    /// It shares a prefix that so many others share that one more copy pays for itself. Were a missing copy
    /// charged to the request, every conversation under one system prompt would settle on one worker.
    Popular,
    /// It repeats a prompt, shares a prefix with a few others, or matches nothing.
    Plain,
}

impl Affinity {
    fn of(kind: PromptKind, candidates: &[Candidate]) -> Self {
        let matches = candidates.iter().map(|candidate| candidate.prefix);
        let longest = matches.clone().max_by_key(|prefix| prefix.matched).unwrap_or_default();
        if longest.matched == 0 || longest.uncached() == 0 {
            return Self::Plain;
        }
        let holders = matches.filter(|prefix| prefix.matched == longest.matched);
        let copied: Tokens = holders.clone().map(|prefix| prefix.matched).sum();
        match holders.map(|prefix| u64::from(prefix.branches)).sum() {
            0 => Self::Continuation(longest.matched),
            branches if branches * branch_worth(kind) >= copied => Self::Popular,
            _ => Self::Plain,
        }
    }

    fn price(self, prefix: PrefixMatch) -> Tokens {
        let own = OWN_PREFILL_WEIGHT * prefix.uncached();
        match self {
            Self::Continuation(longest) if prefix.matched < longest => own + MOVING,
            Self::Continuation(_) | Self::Plain => own,
            Self::Popular => 0,
        }
    }
}

/// The tokens of copying that one branch pays for. A conversation ties its later turns to the worker too.
fn branch_worth(kind: PromptKind) -> Tokens {
    match kind {
        PromptKind::Completion => 64,
        PromptKind::Conversation => 512,
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the policies are {}", Policy::ALL.map(Policy::name).join(", "))]
pub struct UnknownPolicy;

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, UnknownPolicy> {
        Self::ALL.into_iter().find(|policy| policy.name() == name).ok_or(UnknownPolicy)
    }
}
