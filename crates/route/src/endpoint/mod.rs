//! One place where requests run, and the accounts of those that run there.

pub(crate) mod blame;
pub(crate) mod breaker;
pub(crate) mod roster;

use std::sync::Arc;

use crate::cost::backlog::Backlog;
use crate::cost::pace::{Pace, Sample};
use crate::endpoint::blame::Fingerprint;
use crate::endpoint::breaker::Breaker;
use crate::index::approximate::Receipt;
use crate::index::recency::Fork;
use crate::request::Search;
use crate::{
    Charge, Coverage, Demand, Ending, Miss, Placement, PreciseIndex, PrefixIndex, PrefixMatch, RequestId, Seconds,
    TokenPrompt, Tokens, Usage,
};

/// An endpoint's number in the router that issued it. They count from 0, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub(crate) usize);

impl EndpointId {
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Writes replies, and computes the prompts of requests that are not split.
    Decode,
    Prefill,
    /// Turns images into embeddings. Its requests are single images, so its index is of the images that it holds.
    Encode,
}

/// The work that an endpoint has been given and has not finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u64,
    /// The prompt tokens of those.
    pub context: Tokens,
    /// Requests whose prompts are not yet computed.
    pub prefilling: u64,
    /// The uncached tokens of those.
    pub queued_prefill: Tokens,
}

/// An endpoint as the router sees it at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    pub up: bool,
    pub draining: bool,
    pub breaker_open: bool,
    pub load: Load,
    pub indexed_tokens: Tokens,
    pub cache_capacity: Tokens,
    /// How much of its cache its KV events have shown, and the tokens in that.
    pub coverage: Coverage,
    pub reported_tokens: Tokens,
    /// The lengths of the live conversations whose home it is.
    pub pinned: Tokens,
    /// Uncached tokens a second, once a reply has been timed.
    pub prefill_rate: Option<f64>,
}

/// A request that has been placed and has not ended.
#[derive(Debug)]
pub(crate) struct Flight {
    pub placement: Placement,
    pub fingerprint: Fingerprint,
    id: RequestId,
    streamed: bool,
    receipt: Receipt,
    tokens: Option<Arc<TokenPrompt>>,
    pub charge: Option<Charge>,
    /// Set while the endpoint is computing the prompt, or may be.
    timer: Option<Timer>,
    answered: bool,
}

impl Flight {
    /// The tokens that it generated as far as is known, or `None` if its prompt was not computed.
    pub(crate) fn output(&self, ending: Ending) -> Option<Tokens> {
        match ending {
            Ending::Served(usage) => Some(usage.map_or(0, |usage| usage.output)),
            Ending::Abandoned | Ending::Failed => self.answered.then_some(0),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Timer {
    sent: Seconds,
    backlog: Seconds,
    /// Until when other prompts overlap this one, as far as no first token will show it.
    overlapped_until: Seconds,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub id: EndpointId,
    pub role: Role,
    pub up: bool,
    pub draining: bool,
    /// Another program sends it its part of a request, so the driver sees no reply of its own.
    pub behind_sidecar: bool,
    /// Empty if it has not said, and then it is taken to serve any.
    pub models: Vec<String>,
    /// Which of its worker's data-parallel ranks it is, if the router tells them apart.
    pub rank: Option<usize>,
    pub index: PrefixIndex,
    pub precise: PreciseIndex,
    pub pace: Pace,
    pub backlog: Backlog,
    pub breaker: Breaker,
    /// The last request that it was given.
    pub last_request: RequestId,
    requests: u64,
    context: Tokens,
}

impl Endpoint {
    pub(crate) fn new(id: EndpointId, role: Role) -> Self {
        Self {
            id,
            role,
            up: false,
            draining: false,
            behind_sidecar: false,
            models: Vec::new(),
            rank: None,
            index: PrefixIndex::default(),
            precise: PreciseIndex::default(),
            pace: Pace::default(),
            backlog: Backlog::default(),
            breaker: Breaker::default(),
            last_request: RequestId(0),
            requests: 0,
            context: 0,
        }
    }

    pub(crate) fn takes_requests(&self) -> bool {
        self.up && !self.draining
    }

    pub(crate) fn has_slot(&self, max_in_flight: Option<u64>) -> bool {
        self.takes_requests() && max_in_flight.is_none_or(|most| self.requests < most)
    }

    pub(crate) fn serves(&self, model: Option<&str>) -> bool {
        self.models.is_empty() || model.is_none_or(|model| self.models.iter().any(|served| served == model))
    }

    /// The one place where a match is published.
    pub(crate) fn prefix_match(&self, now: Seconds, demand: &Demand, fork: &mut Fork) -> PrefixMatch {
        let guess = self.index.lookup_after(&demand.prompt, fork);
        demand.tokens.as_ref().map_or(guess, |tokens| self.precise.lookup(now, tokens, guess))
    }

    /// Until when it has enough prefill to stay busy.
    pub(crate) fn fed_until(&self) -> Seconds {
        self.backlog.busy_until - self.pace.enough()
    }

    pub(crate) fn load(&self) -> Load {
        let Self { requests, context, .. } = *self;
        Load { requests, context, prefilling: self.backlog.requests(), queued_prefill: self.backlog.tokens() }
    }

    pub(crate) fn status(&self, now: Seconds, pinned: Tokens) -> Status {
        Status {
            up: self.up,
            draining: self.draining,
            breaker_open: self.breaker.is_open(now),
            load: self.load(),
            indexed_tokens: self.index.tokens(),
            cache_capacity: self.index.capacity(),
            coverage: self.precise.coverage(now),
            reported_tokens: self.precise.tokens(),
            pinned,
            prefill_rate: (self.pace.samples > 0).then(|| self.pace.per_token.recip()),
        }
    }

    /// The request counts at once, in both load and index, so each request of a burst sees those before it.
    pub(crate) fn start(&mut self, now: Seconds, id: RequestId, search: &Search, placement: Placement) -> Flight {
        self.requests += 1;
        self.context += placement.prefix.total;
        self.last_request = id;
        let receipt = self.index.insert(&search.demand.prompt);
        let tokens = search.demand.tokens.clone().inspect(|tokens| self.precise.sent(now, tokens));
        // Any other endpoint's whole reply is its first token.
        let streamed = search.demand.streamed || self.role != Role::Decode && !self.behind_sidecar;
        let fingerprint = Fingerprint::of(&search.demand, self);
        let mut flight = Flight {
            placement,
            fingerprint,
            id,
            streamed,
            receipt,
            tokens,
            charge: None,
            timer: None,
            answered: false,
        };
        if !placement.split {
            self.start_prefill(now, &mut flight);
        }
        flight
    }

    pub(crate) fn start_prefill(&mut self, now: Seconds, flight: &mut Flight) {
        flight.placement.split = false;
        // A prompt that could not be read may be of any length, so its time would teach nothing.
        if flight.timer.is_some() || flight.placement.prefix.total == 0 {
            return;
        }
        let overlapped_until = if flight.streamed { self.backlog.unseen_until } else { self.backlog.busy_until };
        flight.timer = Some(Timer { sent: now, backlog: self.backlog.remaining(now), overlapped_until });
        self.backlog.push(now, flight.id, flight.placement.prefix, flight.streamed, &self.pace);
        self.pace.sent();
    }

    pub(crate) fn first_token(&mut self, now: Seconds, flight: &mut Flight) {
        flight.answered = true;
        self.index.computed(&flight.receipt);
        if let Some(mut timer) = flight.timer.take() {
            self.backlog.expire(now);
            timer.overlapped_until = timer.overlapped_until.max(self.backlog.first_token(now, flight.id, &self.pace));
            self.pace.observe(timer.sample(now, flight.placement.prefix.work(), 0));
        }
    }

    /// Returns the miss, if the worker's usage confirms it.
    pub(crate) fn finish(&mut self, now: Seconds, flight: &Flight, ending: Ending) -> Option<Miss> {
        self.requests -= 1;
        self.context -= flight.placement.prefix.total;
        if flight.timer.is_some() {
            self.backlog.remove(now, flight.id, &self.pace);
        }
        if let Some(tokens) = &flight.tokens {
            self.precise.ended(now, tokens, flight.output(ending).is_some());
        }
        if let Ending::Served(usage) = ending {
            self.breaker.succeeded();
            self.index.computed(&flight.receipt);
            // The usage of a split request tells of the prefill worker's cache, and an encoder's of none.
            return self.learn(now, flight, usage.filter(|_| !flight.placement.split && self.role != Role::Encode)?);
        }
        if !flight.answered {
            self.index.retract(&flight.receipt);
        }
        None
    }

    fn learn(&mut self, now: Seconds, flight: &Flight, usage: Usage) -> Option<Miss> {
        let Placement { prefix, miss, .. } = flight.placement;
        let estimate = self.index.confirm(&flight.receipt, usage);
        let cached =
            if flight.tokens.is_some() { usage.cached.map(|cached| cached.min(prefix.total)) } else { estimate };
        if let Some(timer) = flight.timer {
            let work = PrefixMatch { matched: cached.unwrap_or(prefix.matched), ..prefix }.work();
            self.pace.observe(timer.sample(now, work, usage.output.saturating_sub(1)));
        }
        cached.map(|cached| miss.confirmed(cached))
    }
}

impl Timer {
    fn sample(self, now: Seconds, work: Tokens, later_tokens: Tokens) -> Sample {
        let (latency, overlap) = (now - self.sent, self.overlapped_until - self.sent);
        Sample { work, later_tokens, latency, overlap, backlog: self.backlog }
    }
}
