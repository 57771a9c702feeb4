//! What the scheduler notes of one role's legs, its own and its peers' alike, as they start and end.

use std::collections::VecDeque;

use super::arrivals::{Arrivals, Rate};
use super::history::{History, Recorded, Recurrence};
use crate::endpoint::set::EndpointSet;
use crate::endpoint::{Endpoint, InFlight};
use crate::{Ending, Placement, Role, Seconds, Tokens};

/// The most legs in the sample. At a high rate, it takes only every so many, so that it spans [`SAMPLED_TIME`].
const MAX_SAMPLES: usize = 2048;
const SAMPLED_TIME: Seconds = 300.0;
/// A leg that is abandoned this soon without a token was most likely refused by its worker, and is no demand.
const REFUSAL_TIME: Seconds = 1.0;
/// A reply's own cost in a step, apart from its context, as a share of the cost of a context that fills the cache.
const REPLY_SHARE: f64 = 1.0 / 300.0;

/// What is kept with a leg while it runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Visit {
    arrived: Seconds,
    placed: Seconds,
    recurrence: Recurrence,
    mark: Option<u64>,
    /// Its endpoint's [`batch`] and prefill done, as it was placed.
    batch: f64,
    prefill_done: Seconds,
    /// The events of its stream, if the driver has counted them.
    pub events: Option<Tokens>,
}

/// A leg that has ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub ended: Seconds,
    /// How many legs it stands for.
    pub weight: f64,
    pub prompt: Tokens,
    pub recurrence: Recurrence,
    /// The prompt's tokens that its endpoint did not compute. `None` if the prompt was another leg's to compute.
    pub cached: Option<Tokens>,
    /// The tokens after the first, if the reply told.
    pub later_tokens: Option<Tokens>,
    /// From its request's arrival to its placement.
    pub held: Seconds,
    /// From its placement to its first token, if that was seen, and to its end.
    pub first_token: Option<Seconds>,
    pub duration: Seconds,
    /// The part of `duration` in which its endpoint was not computing prompts, and its mean [`batch`] meanwhile.
    pub decoding: Seconds,
    pub batch: f64,
}

/// What the endpoints of a role are like, on average.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    /// The tokens that a cache holds for running requests, and with its slower tier.
    pub memory: f64,
    pub cache: f64,
    /// The time of a first token: `base + per_token × work`.
    pub base: Seconds,
    pub per_token: Seconds,
    pub max_in_flight: Option<u64>,
}

/// The legs of a role that wait in the queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waiting {
    pub legs: usize,
    pub prefill: Seconds,
    /// All that have ever been queued, less those that were then placed.
    pub unplaced: i64,
}

/// One role's traffic and endpoints at one moment, for a [`Sizer`](super::Sizer).
#[derive(Clone, Debug)]
pub struct Demand {
    pub(super) role: Role,
    pub(super) now: Seconds,
    pub(super) rate: Rate,
    /// Oldest first.
    pub(super) samples: Vec<Sample>,
    /// The endpoints that take requests.
    pub(super) serving: usize,
    pub(super) capacity: Capacity,
    pub(super) running: u64,
    pub(super) held: usize,
    /// The prefill that is yet to be done, of held legs and of placed ones.
    pub(super) backlog: Seconds,
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    arrivals: Arrivals,
    history: History,
    samples: VecDeque<Sample>,
    /// The legs that have ended since the last that was sampled.
    skipped: f64,
    /// [`Waiting::unplaced`], as far as it has been counted among the arrivals.
    unplaced: i64,
}

impl Meter {
    /// Counts what the queue has gained, so that the rate is of the legs that are offered, placed or not.
    pub(crate) fn follow_queue(&mut self, now: Seconds, unplaced: i64) {
        self.arrivals.add(now, (unplaced - std::mem::replace(&mut self.unplaced, unplaced)) as f64);
    }

    /// A leg has been placed, whose request `arrived` at that time.
    pub(crate) fn start(&mut self, now: Seconds, arrived: Seconds, flight: &mut InFlight, endpoints: &mut EndpointSet) {
        let Placement { endpoint, prefix, .. } = flight.placement;
        self.arrivals.add(now, 1.0);
        let Recorded { recurrence, mark, stake, superseded } =
            self.history.record(now, arrived, &flight.request.prompt, prefix.matched + prefix.evicted, endpoint);
        self.history.trim(endpoints.len());
        if let Some(old) = superseded {
            endpoints.update(old.endpoint, |endpoint| endpoint.worth.remove(now, old));
        }
        let marks = endpoints.update(endpoint, |endpoint| {
            stake.into_iter().for_each(|stake| endpoint.worth.add(now, stake));
            (batch(endpoint), prefill_done(now, endpoint))
        });
        let (batch, prefill_done) = marks.unwrap_or_default();
        flight.visit = Visit { arrived, placed: now, recurrence, mark, batch, prefill_done, events: None };
    }

    /// The leg is about to be taken off its endpoint.
    pub(crate) fn end(&mut self, now: Seconds, flight: &InFlight, ending: Ending, endpoints: &EndpointSet) {
        let Visit { arrived, placed, mut recurrence, mark, events, .. } = flight.visit;
        mark.into_iter().for_each(|mark| self.history.release(now, mark));
        let is_refused = ending == Ending::Abandoned && flight.answered.is_none() && now - placed < REFUSAL_TIME;
        if is_refused || ending == Ending::Failed {
            return self.arrivals.add(now, -1.0);
        }
        self.skipped += 1.0;
        let is_due = self.skipped >= self.arrivals.recent() * SAMPLED_TIME / MAX_SAMPLES as f64;
        let Some(endpoint) = endpoints.find(flight.placement.endpoint).filter(|_| is_due) else { return };

        let prefix = flight.placement.prefix;
        let usage = if let Ending::Served(usage) = ending { usage } else { None };
        let reported = usage.and_then(|usage| Some(usage.cached? as f64 / usage.prompt.max(1) as f64));
        let cached = reported.map_or(prefix.matched, |share| (share.min(1.0) * prefix.total as f64) as Tokens);
        let cached = (!flight.split).then_some(cached);
        recurrence.reused = recurrence.reused.max(cached.unwrap_or(0)).min(prefix.total);
        recurrence.common = recurrence.common.min(recurrence.reused);
        let output = usage.map(|usage| usage.output).or(events.filter(|&events| flight.streamed && events > 0));
        let is_early = flight.role != Role::Decode;
        let answered = flight.answered.filter(|_| flight.streamed);
        let decoding = match answered {
            Some(answered) if flight.split => now - answered,
            _ => now - placed - (prefill_done(now, endpoint) - flight.visit.prefill_done),
        };
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample {
            ended: now,
            weight: std::mem::take(&mut self.skipped),
            prompt: prefix.total,
            recurrence,
            cached,
            later_tokens: if is_early { Some(0) } else { output.map(|output| output.saturating_sub(1)) },
            held: placed - arrived,
            first_token: answered.map(|answered| answered - placed),
            duration: now - placed,
            decoding,
            batch: flight.visit.batch.midpoint(batch(endpoint)),
        });
    }

    /// `None` if no endpoint has the role.
    pub(crate) fn demand(
        &mut self,
        now: Seconds,
        role: Role,
        waiting: Waiting,
        endpoints: &EndpointSet,
        max_in_flight: Option<u64>,
    ) -> Option<Demand> {
        self.follow_queue(now, waiting.unplaced);
        let all = Vec::from_iter(endpoints.iter().filter(|endpoint| endpoint.role == Some(role)));
        // A worker that has just started says little of the fleet.
        let weight = |endpoint: &Endpoint| f64::from(endpoint.speed.samples.min(64)).max(1e-6);
        let total_weight = all.iter().map(|endpoint| weight(endpoint)).reduce(|sum, one| sum + one)?;
        let mean = |of: fn(&Endpoint) -> f64| all.iter().map(|one| weight(one) * of(one)).sum::<f64>() / total_weight;
        let capacity = Capacity {
            memory: mean(|endpoint| endpoint.index.capacity().max(1) as f64),
            cache: mean(|endpoint| endpoint.index.reach().max(1) as f64),
            base: mean(|endpoint| endpoint.speed.base),
            per_token: mean(|endpoint| endpoint.speed.per_token),
            max_in_flight,
        };
        Some(Demand {
            role,
            now,
            rate: self.arrivals.rate(now),
            samples: self.samples.iter().copied().collect(),
            serving: all.iter().filter(|endpoint| endpoint.takes_requests()).count(),
            capacity,
            running: all.iter().map(|endpoint| endpoint.load().requests).sum(),
            held: waiting.legs,
            backlog: waiting.prefill + all.iter().map(|endpoint| endpoint.backlog.remaining(now)).sum::<Seconds>(),
        })
    }
}

/// How large a batch is to the time of a step: about the share of the cache that its contexts fill.
pub(super) fn batch_of(requests: f64, context: f64, memory: f64) -> f64 {
    requests * REPLY_SHARE + context / memory
}

fn batch(endpoint: &Endpoint) -> f64 {
    let load = endpoint.load();
    batch_of(load.requests as f64, load.context as f64, endpoint.index.capacity().max(1) as f64)
}

/// The time that an endpoint has ever spent on prompts.
fn prefill_done(now: Seconds, endpoint: &Endpoint) -> Seconds {
    endpoint.prefill_sent - endpoint.backlog.remaining(now)
}
