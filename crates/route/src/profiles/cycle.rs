//! A scheduling cycle: one request's pass through the plugins, and all that they may read.

use std::sync::Arc;

use fastrand::Rng;

use super::producers::TopologyLabels;
use crate::cost::balancer::Balancer;
use crate::{EndpointId, Pod, PrefixMatch, Quote, RoutingRequest, Seconds, Tokens};

/// An endpoint, with what was published about this request there.
#[derive(Debug)]
pub(crate) struct Facts<'a> {
    pub id: EndpointId,
    pub pod: &'a Pod,
    pub requests: u64,
    /// The index's own match. Plugins read the coarser `matched` and `uncached`.
    pub prefix: PrefixMatch,
    pub matched: Tokens,
    pub uncached: Tokens,
    /// The matched part of the prompt, from 0 to 1.
    pub share: f64,
    /// The same as `matched` and `share`, without what is in a slower tier.
    pub in_memory: (Tokens, f64),
    pub forecast: Option<Forecast>,
}

/// The latency that a request is predicted to have on one endpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forecast {
    pub first_token: Seconds,
    /// The objective less the forecast, for the first token and for a later one. A missing objective for the first
    /// counts as 0, so that the soonest has the least deficit.
    pub headroom: [Seconds; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a> {
    pub facts: &'a Facts<'a>,
    pub score: f64,
}

impl<'a> std::ops::Deref for Candidate<'a> {
    type Target = Facts<'a>;

    fn deref(&self) -> &Facts<'a> {
        self.facts
    }
}

pub(crate) struct Cycle<'a> {
    pub now: Seconds,
    pub request: &'a Arc<RoutingRequest>,
    pub topology: &'a TopologyLabels,
    /// For the cost policy's prices, and for the sessions in its affinity table.
    pub balancer: &'a Balancer,
    /// The endpoints that may take the request, in order of id.
    pub pool: &'a [Facts<'a>],
    /// The endpoint that the request's burst was given.
    pub burst: Option<EndpointId>,
    /// The pod that the previous profile chose.
    pub peer: Option<&'a Pod>,
    pub rng: Rng,
}

/// The candidates, and the weight of the scorer that has them.
pub(crate) struct Scores<'t, 'a>(pub &'t mut [Candidate<'a>], pub f64);

impl<'a> Scores<'_, 'a> {
    /// Adds each candidate's weighted score. A score that is not a number counts as 0.
    pub(crate) fn add(self, mut score: impl FnMut(&Facts<'a>) -> f64) {
        for candidate in self.0 {
            let score = score(candidate.facts);
            candidate.score += if score > 0.0 { self.1 * score.min(1.0) } else { 0.0 };
        }
    }

    /// The least and the greatest value among the candidates.
    pub(crate) fn range(&self, value: impl Fn(&Facts<'a>) -> Option<f64>) -> (f64, f64) {
        range(self.0.iter().filter_map(|candidate| value(candidate.facts)))
    }
}

pub(crate) fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| (least.min(value), most.max(value)))
}

/// Where `value` lies in a range, from 0 to 1. `None` if the range is a point.
pub(crate) fn position(value: f64, (least, most): (f64, f64)) -> Option<f64> {
    (most > least).then(|| (value - least) / (most - least))
}

/// Keeps the candidates that pass, unless none would.
pub(crate) fn prefer<'a>(candidates: &mut Vec<Candidate<'a>>, passes: impl Fn(&Facts<'a>) -> bool) {
    if candidates.iter().any(|candidate| passes(candidate)) {
        candidates.retain(|candidate| passes(candidate));
    }
}

/// Finds an endpoint among `quotes`, which are in order of id.
pub(crate) fn quote_of(quotes: &[Quote], id: EndpointId) -> Option<&Quote> {
    quotes.binary_search_by_key(&id, |quote| quote.endpoint).ok().map(|position| &quotes[position])
}
