//! One place where requests run, and the accounts of those that run there.

pub(crate) mod blame;
pub(crate) mod breaker;
pub(crate) mod pod;
pub(crate) mod set;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::cost::backlog::Backlog;
use crate::cost::speed::{MEMORY, Sample, SpeedModel};
use crate::cost::transfer::{FetchSpeed, TransferModel};
use crate::cost::warmth::ReplyPace;
use crate::endpoint::breaker::Breaker;
use crate::index::approximate::Receipt;
use crate::index::recency::Fork;
use crate::scaling::meter::Visit;
use crate::scaling::worth::Worth;
use crate::scheduler::replicas::EndpointKey;
use crate::{
    AffinityCharge, Coverage, Ending, EndpointId, Miss, Placement, Pod, PreciseIndex, PrefixIndex, PrefixMatch,
    RequestId, Role, RoutingRequest, Seconds, Tokens, Usage,
};

/// A peer's timing that is longer than this is not believed.
const MAX_LATENCY: Seconds = 1e6;

/// The work that an endpoint has been given and has not finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub requests: u64,
    /// The prompt tokens of its requests.
    pub context: Tokens,
    /// Requests whose prompts are not yet computed.
    pub prefilling: u64,
    /// The uncached tokens of the prompts that are not yet computed.
    pub queued_prefill: Tokens,
}

/// An endpoint as the scheduler sees it at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    pub up: bool,
    pub draining: bool,
    pub breaker_open: bool,
    pub load: Load,
    /// What its memory holds, and can hold.
    pub indexed_tokens: Tokens,
    pub cache_capacity: Tokens,
    /// What only its slower tier holds.
    pub offloaded_tokens: Tokens,
    /// How much of its cache its KV events have shown, and the tokens in that.
    pub coverage: Coverage,
    pub reported_tokens: Tokens,
    /// The lengths of the live conversations whose home it is.
    pub pinned: Tokens,
    /// Uncached tokens a second, once a reply has been timed.
    pub prefill_rate: Option<f64>,
    /// Tokens pulled from other workers, and loaded from its slower tier, in a second, once that has been timed.
    pub pull_rate: Option<f64>,
    pub load_rate: Option<f64>,
}

/// A leg that has been placed and has not ended.
#[derive(Debug)]
pub(crate) struct InFlight {
    pub placement: Placement,
    pub role: Role,
    /// The request that it is a leg of.
    pub parent: RequestId,
    /// Whether a prefill endpoint computes the prompt for this decode leg.
    pub split: bool,
    /// What it adds to its pod's tokens in flight.
    pub load: Tokens,
    /// Its entry in the accounts of conversations.
    pub charge: Option<AffinityCharge>,
    /// When its first token came.
    pub answered: Option<Seconds>,
    pub request: Arc<RoutingRequest>,
    /// Whether the driver will report its first token.
    pub streamed: bool,
    /// Whether another replica placed it. That one times it too.
    pub is_peers: bool,
    /// Its timing, until the peers have been told of it.
    pub timing: Option<Sample>,
    pub visit: Visit,
    receipt: Receipt,
    /// Whether it waits for an earlier leg, such as the one that computes its prompt.
    is_deferred: bool,
    /// Set while the endpoint is computing the prompt, or may be.
    timer: Option<Timer>,
}

impl InFlight {
    pub(crate) fn is_timed(&self) -> bool {
        self.timer.is_some()
    }

    /// The tokens that it generated as far as is known, or `None` if its prompt was not computed.
    pub(crate) fn output(&self, ending: Ending) -> Option<Tokens> {
        match ending {
            Ending::Served(usage) => Some(usage.map_or(0, |usage| usage.output)),
            Ending::Abandoned | Ending::Failed => self.answered.map(|_| 0),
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
    pub key: EndpointKey,
    /// The one role that a policy uses it for. `None` if its labels name no known role.
    pub role: Option<Role>,
    pub pod: Pod,
    pub up: bool,
    pub draining: bool,
    /// Whether its engine runs short and urgent prompts between the chunks of a long one.
    pub interleaves: bool,
    /// The models that it serves. If it has listed none, it is taken to serve any.
    pub models: Vec<String>,
    /// Which of its worker's data-parallel ranks it is, if the driver tells them apart.
    pub rank: Option<usize>,
    /// The hash of the format of its KV, if it can pull from and serve the endpoints of that format.
    pub format: Option<u64>,
    pub index: PrefixIndex,
    pub precise: PreciseIndex,
    pub speed: SpeedModel,
    pub transfers: TransferModel,
    /// The latest timings, from which a replica that has just started learns the speed.
    pub timings: VecDeque<Sample>,
    /// The held leg of a peer for which it is left free, and until when.
    pub reserved: Option<(RequestId, Seconds)>,
    pub backlog: Backlog,
    /// The predicted time of all the prefill that it has ever been sent.
    pub prefill_sent: Seconds,
    pub worth: Worth,
    pub breaker: Breaker,
    /// The last request that it was given.
    pub last_request: RequestId,
    requests: u64,
    /// Its legs that wait for an earlier one.
    deferred: u64,
    context: Tokens,
    pace: ReplyPace,
}

impl Endpoint {
    pub(crate) fn new(id: EndpointId, pod: Pod) -> Self {
        Self {
            id,
            key: pod.key(),
            role: Role::of(&pod.labels),
            pod,
            up: false,
            draining: false,
            interleaves: false,
            models: Vec::new(),
            rank: None,
            format: None,
            index: PrefixIndex::default(),
            precise: PreciseIndex::default(),
            speed: SpeedModel::default(),
            transfers: TransferModel::default(),
            timings: VecDeque::new(),
            reserved: None,
            backlog: Backlog::default(),
            prefill_sent: 0.0,
            worth: Worth::default(),
            breaker: Breaker::default(),
            last_request: RequestId(0),
            requests: 0,
            deferred: 0,
            context: 0,
            pace: ReplyPace::default(),
        }
    }

    pub(crate) fn takes_requests(&self) -> bool {
        self.up && !self.draining
    }

    /// Whether it takes requests, is within this one's subset, and is none of `avoid`, which is in order of id.
    pub(crate) fn is_allowed(&self, request: &RoutingRequest, avoid: &[EndpointId]) -> bool {
        self.takes_requests() && avoid.binary_search(&self.id).is_err() && self.pod.is_in(request.subset.as_ref())
    }

    pub(crate) fn has_slot(&self, max_in_flight: Option<u64>) -> bool {
        self.takes_requests() && max_in_flight.is_none_or(|most| self.requests < most)
    }

    pub(crate) fn serves(&self, model: Option<&str>) -> bool {
        self.models.is_empty() || model.is_none_or(|model| self.models.iter().any(|served| served == model))
    }

    /// The one place where a match is published.
    pub(crate) fn prefix_match(&self, now: Seconds, request: &RoutingRequest, fork: &mut Fork) -> PrefixMatch {
        let guess = self.index.lookup_after(&request.prompt, fork);
        request.tokens.as_ref().map_or(guess, |tokens| self.precise.lookup(now, tokens, guess))
    }

    pub(crate) fn can_pull_from(&self, source: &Self) -> bool {
        self.id != source.id && self.format.is_some() && self.format == source.format
    }

    /// The part of its match for a request that another endpoint could pull now.
    pub(crate) fn computed_part(&self, request: &RoutingRequest, prefix: PrefixMatch) -> PrefixMatch {
        // A reply that is not streamed shows nothing until it ends, but the backlog predicts the end of its prefill.
        let uncomputed =
            if self.backlog.requests() + self.deferred > 0 { self.index.uncomputed(&request.prompt) } else { 0 };
        let uncomputed = uncomputed.saturating_mul(prefix.total) / request.prompt.tokens().max(1);
        let matched = prefix.matched - uncomputed.min(prefix.leading());
        PrefixMatch { matched, offloaded: prefix.offloaded.min(matched), ..prefix }
    }

    /// The time that it takes to fetch a token, as far as its own timings tell.
    pub(crate) fn fetch_speed(&self) -> FetchSpeed {
        self.transfers.speed(FetchSpeed::guess(self.speed.per_token))
    }

    /// Until when it has enough prefill to stay busy.
    pub(crate) fn fed_until(&self) -> Seconds {
        self.backlog.busy_until - self.speed.enough()
    }

    /// The share of its cache, in all tiers, that running prompts fill, times the slowdown of their replies.
    pub(crate) fn occupancy(&self) -> f64 {
        self.context as f64 / self.index.reach().max(1) as f64 * self.pace.slowdown()
    }

    pub(crate) fn load(&self) -> Load {
        let Self { requests, context, .. } = *self;
        Load { requests, context, prefilling: self.backlog.requests(), queued_prefill: self.backlog.tokens() }
    }

    pub(crate) fn status(&self, now: Seconds, pinned: Tokens) -> Status {
        let [pull_rate, load_rate] = self.transfers.rates();
        Status {
            up: self.up,
            draining: self.draining,
            breaker_open: self.breaker.is_open(now),
            load: self.load(),
            indexed_tokens: self.index.tokens(),
            cache_capacity: self.index.capacity(),
            offloaded_tokens: self.index.offloaded_tokens(),
            coverage: self.precise.coverage(now),
            reported_tokens: self.precise.tokens(),
            pinned,
            prefill_rate: (self.speed.samples > 0).then(|| self.speed.per_token.recip()),
            pull_rate,
            load_rate,
        }
    }

    /// The leg counts at once, in both load and index, so each request of a burst sees those before it.
    pub(crate) fn start(
        &mut self,
        now: Seconds,
        parent: RequestId,
        role: Role,
        request: Arc<RoutingRequest>,
        placement: Placement,
        streamed: bool,
    ) -> InFlight {
        self.requests += 1;
        self.deferred += 1;
        self.context += placement.prefix.total;
        (self.last_request, self.reserved) = (placement.leg, None);
        let receipt = self.index.insert(&request.prompt);
        request.tokens.iter().for_each(|tokens| self.precise.sent(now, tokens));
        let load = placement.prefix.uncached();
        self.pod.tokens += load;
        let mut flight = InFlight {
            placement,
            role,
            parent,
            split: false,
            load,
            charge: None,
            answered: None,
            request,
            streamed,
            is_peers: false,
            timing: None,
            visit: Visit::default(),
            receipt,
            is_deferred: true,
            timer: None,
        };
        self.expect_pull(&mut flight, placement.prefix.pulled);
        flight
    }

    /// Notes that so many of a leg's matched tokens are pulled. It must have had none before.
    pub(crate) fn expect_pull(&mut self, flight: &mut InFlight, tokens: Tokens) {
        if tokens > 0 {
            (flight.placement.prefix.pulled, flight.receipt.pulled) = (tokens, tokens);
            self.transfers.open_pull(tokens);
        }
    }

    /// The leg's prompt joins the backlog, and its timer starts. Only the first call counts.
    pub(crate) fn start_prefill(&mut self, now: Seconds, flight: &mut InFlight) {
        let Placement { leg, prefix, .. } = flight.placement;
        flight.split = false;
        self.end_deferral(flight);
        // A prompt that could not be read may be of any length, so its time would teach nothing.
        if flight.timer.is_some() || flight.answered.is_some() || prefix.total == 0 {
            return;
        }
        let overlapped_until = if flight.streamed { self.backlog.unseen_until } else { self.backlog.busy_until };
        flight.timer = Some(Timer { sent: now, backlog: self.backlog.remaining(now), overlapped_until });
        self.backlog.push(now, leg, prefix, flight.request.priority, flight.streamed, &self.speed);
        self.speed.sent();
        self.prefill_sent += self.speed.prefill_time(prefix.work());
    }

    /// Unless the pod's tokens in flight count output, the leg now adds nothing to them.
    pub(crate) fn first_token(&mut self, now: Seconds, flight: &mut InFlight, counts_output: bool) {
        flight.answered = Some(now);
        self.end_deferral(flight);
        if !counts_output {
            self.pod.tokens -= std::mem::take(&mut flight.load);
        }
        self.index.computed(&flight.receipt);
        if let Some(mut timer) = flight.timer.take() {
            self.backlog.expire(now);
            timer.overlapped_until =
                timer.overlapped_until.max(self.backlog.first_token(now, flight.placement.leg, &self.speed));
            self.time(now, flight, timer, flight.placement.prefix.work(), 0);
        }
    }

    /// Returns the miss, if the worker's usage confirms it.
    pub(crate) fn finish(&mut self, now: Seconds, flight: &mut InFlight, ending: Ending) -> Option<Miss> {
        self.requests -= 1;
        self.end_deferral(flight);
        self.context -= flight.placement.prefix.total;
        self.pod.tokens -= flight.load;
        self.transfers.close_pull(flight.placement.prefix.pulled);
        if flight.timer.is_some() {
            self.backlog.remove(now, flight.placement.leg, &self.speed);
        }
        if let Some(tokens) = &flight.request.tokens {
            self.precise.ended(now, tokens, flight.output(ending).is_some());
        }
        if let Ending::Served(usage) = ending {
            if !flight.is_peers {
                self.breaker.succeeded();
            }
            self.index.computed(&flight.receipt);
            if let Some((first_token, usage)) = flight.answered.zip(usage) {
                self.pace.observe(now - first_token, usage.output.saturating_sub(1));
            }
            // The usage of a split request tells of the prefill worker's cache, and an encoder's of none.
            let usage = usage.filter(|_| !flight.split && flight.role != Role::Encode);
            let cached = usage.and_then(|usage| self.learn(now, flight, usage));
            let Placement { prefix: PrefixMatch { matched, pulled, .. }, miss, .. } = flight.placement;
            if pulled > 0 {
                self.transfers.confirm_pull(pulled, cached.map(|cached| cached.saturating_sub(matched - pulled)));
            }
            return cached.map(|cached| miss.confirmed(cached));
        }
        if flight.answered.is_none() {
            self.index.retract(&flight.receipt);
        }
        None
    }

    fn end_deferral(&mut self, flight: &mut InFlight) {
        self.deferred -= u64::from(std::mem::take(&mut flight.is_deferred));
    }

    /// Returns how much of the prompt was cached, if the usage tells.
    fn learn(&mut self, now: Seconds, flight: &mut InFlight, usage: Usage) -> Option<Tokens> {
        let prefix = flight.placement.prefix;
        let estimate = self.index.confirm(&flight.receipt, usage);
        let cached = if flight.request.tokens.is_some() {
            usage.cached.map(|cached| cached.min(prefix.total))
        } else {
            estimate
        };
        if let Some(timer) = flight.timer {
            let work = PrefixMatch { matched: cached.unwrap_or(prefix.matched), ..prefix }.work();
            self.time(now, flight, timer, work, usage.output.saturating_sub(1));
        }
        cached
    }

    /// Learns from the time to a leg's first token, or to the end of its `later_tokens`. A leg that fetches KV teaches
    /// the speed of whichever is most of its work.
    fn time(&mut self, now: Seconds, flight: &mut InFlight, mut timer: Timer, work: Tokens, later_tokens: Tokens) {
        if flight.is_peers {
            return;
        }
        let prefix = flight.placement.prefix;
        if prefix.fetched() > 0 {
            let (fetch, prefill) = (self.fetch_speed().time(prefix), self.speed.base + self.speed.prefill_time(work));
            if !self.transfers.has_counters() && prefix.fetched() > work {
                if later_tokens == 0 && self.speed.samples > 0 {
                    let rest = now - timer.sent - prefill;
                    self.transfers.infer(prefix, fetch, [rest - timer.backlog, rest]);
                }
                return;
            } else if fetch > prefill {
                return;
            }
            timer.sent += fetch;
        }
        let timing = timer.sample(now, work, later_tokens);
        flight.timing = Some(timing);
        self.observe(timing);
    }

    /// Learns from a timing, be it this replica's or a peer's.
    pub(crate) fn observe(&mut self, timing: Sample) {
        if [timing.latency, timing.overlap, timing.backlog].iter().all(|&time| time < MAX_LATENCY) {
            if self.timings.len() >= MEMORY as usize {
                self.timings.pop_front();
            }
            self.timings.push_back(timing);
            self.speed.observe(timing);
        }
    }
}

impl Timer {
    fn sample(self, now: Seconds, work: Tokens, later_tokens: Tokens) -> Sample {
        let (latency, overlap) = (now - self.sent, self.overlapped_until - self.sent);
        Sample { work, later_tokens, latency, overlap, backlog: self.backlog }
    }
}
