//! The default policy: what an endpoint would cost a request and those after it, in seconds.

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
/// The chance that a prefix thought evicted is still there. Trying it now and then is how a large cache is found out.
const SURVIVAL: f64 = 0.1;
/// Speeds within this factor of the typical one count as equal, or noise would decide where an idle fleet is filled.
const SAME_SPEED: f64 = 1.3;

/// Everything that a policy may know of one endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: EndpointId,
    pub prefix: PrefixMatch,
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

impl Candidate {
    pub(crate) fn seat(&self) -> AffinityCandidate {
        AffinityCandidate { place: self.id.0, requests: self.load.requests, cached: self.prefix.matched }
    }
}

pub(crate) fn price_each(candidates: &mut [Candidate], cost: impl Fn(&Candidate) -> f64) {
    candidates.iter_mut().for_each(|candidate| candidate.cost = cost(candidate));
}

pub(crate) fn price(kind: PromptKind, typical: Seconds, candidates: &mut [Candidate]) {
    let affinity = Affinity::of(kind, candidates);
    let fewest = candidates.iter().map(|candidate| candidate.load.requests).min().unwrap_or(0) as f64;
    let mean = |of: fn(&Load) -> u64| {
        candidates.iter().map(|candidate| of(&candidate.load)).sum::<u64>() as f64 / candidates.len() as f64
    };
    let (busy, usual_batch) = (mean(|load| load.prefilling.min(1)), mean(|load| load.requests + 1));
    let weight = |batch: f64| CACHE_WEIGHT + STALL_WEIGHT * batch / usual_batch + DELAY_WEIGHT * busy * busy;
    price_each(candidates, |candidate| {
        let lead = candidate.load.requests as f64 - fewest;
        let crowding = (1.0 + weight(usual_batch)) * CROWDING * lead * lead / (1.0 + fewest / CROWDING_BATCH);
        let distinct = |own: &Seconds| !(1.0 / SAME_SPEED..SAME_SPEED).contains(&(own / typical));
        let per_token = candidate.per_token.filter(distinct).unwrap_or(typical);
        let (prefill, moving) = affinity.charge(candidate.prefix);
        // A slow worker is slow for this request alone. What later ones lose is the fleet's time.
        candidate.wait
            + per_token * prefill
            + typical * (weight((candidate.load.requests + 1) as f64) * prefill + moving + crowding)
    });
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
