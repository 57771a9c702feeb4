//! The ways of choosing an endpoint. Each gives every candidate a cost, and the lowest wins.

use std::fmt;
use std::str::FromStr;

use super::price::{self, Candidate, Market, price_each};
use super::pull::Pull;
use crate::{AffinityConfig, PromptKind, Seconds, Tokens};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Prices each worker in seconds, and holds a request until the best can start on it.
    #[default]
    Cost,
    /// Takes the workers in turn.
    RoundRobin,
    /// The fewest requests in flight.
    LeastLoad,
    /// llm-d's default scores: prefix × 3, queue × 2, free KV cache × 2.
    Weighted,
    /// Prefill tokens times batch size.
    LMetric,
}

/// The policy, and the limits on the requests that it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PolicyConfig {
    pub policy: Policy,
    /// Held requests are shed once the queue is larger than this.
    pub queue_limit: QueueSize,
    /// Held requests are shed once their prefill would take the fleet longer than this.
    pub max_queue_time: Option<Seconds>,
    /// The most requests that one endpoint is given at a time.
    pub max_in_flight: Option<u64>,
    /// With prefill endpoints, a request is split if its decode endpoint lacks this many of its tokens.
    pub min_split_tokens: Tokens,
    /// If set, a request that names its conversation goes to that conversation's home, whatever the prices.
    pub affinity: Option<AffinityConfig>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSize {
    pub requests: usize,
    pub bytes: u64,
}

impl Default for PolicyConfig {
    fn default() -> Self {
        let queue_limit = QueueSize { requests: 4096, bytes: 1 << 30 };
        Self {
            policy: Policy::default(),
            queue_limit,
            max_queue_time: None,
            max_in_flight: None,
            min_split_tokens: 256,
            affinity: None,
        }
    }
}

impl Policy {
    pub const ALL: [Self; 5] = [Self::Cost, Self::RoundRobin, Self::LeastLoad, Self::Weighted, Self::LMetric];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::RoundRobin => "round-robin",
            Self::LeastLoad => "least-load",
            Self::Weighted => "weighted",
            Self::LMetric => "lmetric",
        }
    }

    pub(crate) fn binds_late(self) -> bool {
        self == Self::Cost
    }

    /// Sets each candidate's cost. `pulls` has an entry for each candidate, or is empty. Only the default policy's
    /// choice depends on them.
    pub(crate) fn price(self, kind: PromptKind, market: Market, candidates: &mut [Candidate], pulls: &[Option<Pull>]) {
        match self {
            Self::Cost => price::price(kind, market, candidates, pulls),
            Self::RoundRobin => price_each(candidates, |_| 0.0),
            Self::LeastLoad => price_each(candidates, |candidate| candidate.load.requests as f64),
            Self::Weighted => price_by_scores(candidates),
            Self::LMetric => price_each(candidates, |Candidate { prefix, load, .. }| {
                (load.queued_prefill + prefix.uncached()) as f64 * (load.requests + 1) as f64
            }),
        }
    }
}

/// The cost is what a candidate falls short of the full score.
fn price_by_scores(candidates: &mut [Candidate]) {
    let queues = candidates.iter().map(|candidate| candidate.load.prefilling);
    let (shortest, longest) = (queues.clone().min().unwrap_or(0), queues.max().unwrap_or(0));
    let share = |part: u64, whole: u64| (part as f64 / whole.max(1) as f64).min(1.0);
    price_each(candidates, |Candidate { prefix, load, capacity, .. }| {
        3.0 * share(prefix.uncached(), prefix.total)
            + 2.0 * share(load.prefilling - shortest, longest - shortest)
            + 2.0 * share(load.context, *capacity)
    });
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
