//! The default policy: what an endpoint would cost a request and those after it, in seconds.

use super::pull::Pull;
use super::warmth::{is_cold, net_of_fetches};
use crate::{AffinityCandidate, EndpointId, Load, PrefixMatch, PromptKind, Seconds, Tokens};

/// New prefill also costs others, in multiples of its own time. It takes room in a cache, it stalls the replies that run
/// beside it (this much for a batch of the usual size), and it delays later prompts (this much if every worker is busy,
/// and little while they have idle ones to turn to).
const CACHE_WEIGHT: f64 = 0.5;
const STALL_WEIGHT: f64 = 0.5;
const DELAY_WEIGHT: f64 = 6.0;
/// Tokens of prefill, times the square of a worker's lead in requests: a small lead barely counts, and a large one outweighs
/// any cache.
const CROWDING: f64 = 4.5;
/// Leads that arise by chance grow with the batch. At this size of batch, a lead counts half.
const CROWDING_BATCH: f64 = 8.0;
/// The tokens that it costs to take a conversation from its worker, which also holds the reply that the index never
/// saw. Without it, short conversations would wander at every ripple of load.
const MOVING: f64 = 512.0;
/// The same for a conversation that is pulled, with its reply.
const MOVING_BY_PULL: f64 = 32.0;
/// A pull leaves a copy behind, so it takes room from other prompts. Each token of those costs this many of prefill.
const COPY_WEIGHT: f64 = 0.5;
/// A conversation that moves to a new worker stays there, so this turn is charged only a share of the pull.
const NEWCOMER_SHARE: f64 = 1.0 / 8.0;
/// The chance that a prefix thought evicted is still there. Trying it now and then is how a large cache is found out.
const SURVIVAL: f64 = 0.1;
/// Speeds within this factor of the typical one count as equal, or noise would decide where an idle fleet is filled.
const SAME_SPEED: f64 = 1.3;

/// Everything that a policy may know of one endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: EndpointId,
    /// What it holds itself.
    pub prefix: PrefixMatch,
    /// The time to load the part of that which is in its slower tier.
    pub load_time: Seconds,
    pub load: Load,
    pub capacity: Tokens,
    /// Whether the request is cold on it, and its cache has no room to spare.
    pub is_barred: bool,
    /// The wait for its unfinished prefill, and for the held requests that will go there first.
    pub wait: Seconds,
    /// Its time for a token of prefill, if it has been timed often enough, and lately.
    pub per_token: Option<Seconds>,
    /// Set by the policy.
    pub cost: f64,
}

/// What prices depend on beside the candidates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Market {
    /// The typical endpoint's time for a token of prefill.
    pub per_token: Seconds,
    /// The share of evicted tokens that are expected to be wanted again.
    pub reserve: f64,
}

impl Candidate {
    /// Whether the request is cold on it, after its load and `pull`. `per_token` is the time to compute a token.
    pub(crate) fn is_cold(&self, pull: Option<&Pull>, per_token: Seconds) -> bool {
        let (prefix, pull_time) = pull.map_or((self.prefix, 0.0), |pull| (pull.prefix, pull.time));
        is_cold(net_of_fetches(prefix, self.load_time + pull_time, per_token), self.capacity)
    }

    pub(crate) fn seat(&self) -> AffinityCandidate {
        AffinityCandidate { place: self.id.0, requests: self.load.requests, cached: self.prefix.matched }
    }
}

pub(crate) fn price_each(candidates: &mut [Candidate], cost: impl Fn(&Candidate) -> f64) {
    candidates.iter_mut().for_each(|candidate| candidate.cost = cost(candidate));
}

/// Each candidate costs the least of computing what its memory lacks, loading that from its slower tier, and pulling it.
pub(crate) fn price(kind: PromptKind, market: Market, candidates: &mut [Candidate], pulls: &[Option<Pull>]) {
    let (affinity, typical) = (Affinity::of(kind, candidates), market.per_token);
    let fewest = candidates.iter().map(|candidate| candidate.load.requests).min().unwrap_or(0) as f64;
    let mean = |of: fn(&Load) -> u64| {
        candidates.iter().map(|candidate| of(&candidate.load)).sum::<u64>() as f64 / candidates.len() as f64
    };
    let (busy, usual_batch) = (mean(|load| load.prefilling.min(1)), mean(|load| load.requests + 1));
    let weight = |batch: f64| CACHE_WEIGHT + STALL_WEIGHT * batch / usual_batch + DELAY_WEIGHT * busy * busy;
    let computing = |candidate: &Candidate, prefix: PrefixMatch| {
        let lead = candidate.load.requests as f64 - fewest;
        let crowding = (1.0 + weight(usual_batch)) * CROWDING * lead * lead / (1.0 + fewest / CROWDING_BATCH);
        let distinct = |own: &Seconds| !(1.0 / SAME_SPEED..SAME_SPEED).contains(&(own / typical));
        let per_token = candidate.per_token.filter(distinct).unwrap_or(typical);
        let (prefill, moving) = affinity.charge(prefix);
        // A slow worker is slow for this request alone. What later ones lose is the fleet's time.
        candidate.wait
            + per_token * prefill
            + typical * (weight((candidate.load.requests + 1) as f64) * prefill + moving + crowding)
    };
    price_each(candidates, |candidate| match computing(candidate, candidate.prefix) {
        cost if candidate.prefix.offloaded == 0 => cost,
        cost => (cost + candidate.load_time).min(computing(candidate, candidate.prefix.in_memory())),
    });
    for (candidate, pull) in candidates.iter_mut().zip(pulls) {
        let Some(pull) = pull.filter(|pull| pull.pays) else { continue };
        let copy = (COPY_WEIGHT + market.reserve * weight(usual_batch)) * pull.displaced as f64;
        let time = pull.time * if pull.fills_newcomer { NEWCOMER_SHARE } else { 1.0 };
        let transfer = affinity.own_share(pull.prefix) * (time + typical * (copy + MOVING_BY_PULL));
        let saving = candidate.cost - candidate.load_time - computing(candidate, pull.prefix);
        candidate.cost -= (pull.delivery * saving - transfer).max(0.0);
    }
}

/// What the fleet's longest match says about a request.
#[derive(Clone, Copy)]
enum Affinity {
    /// The request continues an earlier prompt, of which the fleet holds this many tokens.
    Continuation(Tokens),
    /// The request shares this many tokens with so many others that one more copy pays for itself. Were a missing copy
    /// charged to the request, every conversation under one system prompt would settle on one worker.
    Popular(Tokens),
    /// The request repeats a prompt, shares a prefix with a few others, or matches nothing.
    Plain,
}

impl Affinity {
    fn of(kind: PromptKind, candidates: &[Candidate]) -> Self {
        let matches = candidates.iter().map(|candidate| candidate.prefix);
        let longest = matches.clone().max_by_key(|prefix| prefix.leading()).unwrap_or_default();
        if longest.leading() == 0 || longest.leading() == longest.total {
            return Self::Plain;
        }
        let holders = matches.filter(|prefix| prefix.leading() == longest.leading());
        let copied: Tokens = holders.clone().map(PrefixMatch::leading).sum();
        match holders.map(|prefix| u64::from(prefix.branches)).sum() {
            0 => Self::Continuation(longest.leading()),
            branches if branches * branch_worth(kind) >= copied => Self::Popular(longest.leading()),
            _ => Self::Plain,
        }
    }

    /// The share of a pull that a request is charged for.
    fn own_share(self, prefix: PrefixMatch) -> f64 {
        let Self::Popular(shared) = self else { return 1.0 };
        prefix.matched.saturating_sub(shared).min(prefix.pulled) as f64 / prefix.pulled as f64
    }

    /// The prefill that a request is charged for on one endpoint, and the price of moving it there, in tokens.
    fn charge(self, prefix: PrefixMatch) -> (f64, f64) {
        let (free, moving) = match self {
            Self::Continuation(longest) if prefix.leading() < longest => (0, MOVING),
            Self::Continuation(_) | Self::Plain => (0, 0.0),
            Self::Popular(shared) => (shared, 0.0),
        };
        let sure = (prefix.leading().max(free) + prefix.spans).min(prefix.total);
        let unsure = (prefix.matched + prefix.evicted).saturating_sub(sure);
        (prefix.work_of((prefix.total - sure) as f64 - SURVIVAL * unsure as f64), moving)
    }
}

/// The tokens of copying that one branch pays for. A conversation ties its later turns to the worker too.
fn branch_worth(kind: PromptKind) -> Tokens {
    match kind {
        PromptKind::Completion => 64,
        PromptKind::Conversation => 512,
    }
}
