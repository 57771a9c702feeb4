//! One request's pass through the stages, and all that they may read.

use fastrand::Rng;

use super::latency::Forecast;
use super::session::Sessions;
use super::{Job, Plan, Pod, Profile};
use crate::{EndpointId, PrefixMatch, Quote, Router, Seconds, Tokens};

/// An endpoint, with what was published about this request there.
#[derive(Debug)]
pub(super) struct Facts<'a> {
    pub pod: &'a Pod,
    pub requests: u64,
    pub matched: Tokens,
    pub uncached: Tokens,
    /// The matched part of the prompt, from 0 to 1.
    pub share: f64,
    pub forecast: Option<Forecast>,
}

impl Facts<'_> {
    pub(super) fn prefix(&self) -> PrefixMatch {
        PrefixMatch { matched: self.matched, total: self.matched + self.uncached, ..PrefixMatch::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate<'a> {
    pub facts: &'a Facts<'a>,
    pub score: f64,
}

impl<'a> std::ops::Deref for Candidate<'a> {
    type Target = Facts<'a>;

    fn deref(&self) -> &Facts<'a> {
        self.facts
    }
}

pub(super) struct Round<'a> {
    pub now: Seconds,
    pub plan: &'a Plan,
    pub job: &'a Job,
    pub router: &'a Router,
    /// In order of id, as candidates are until they are picked.
    pub pool: &'a [Facts<'a>],
    pub sessions: &'a Sessions,
    /// Where the rest of its burst goes.
    pub burst: Option<EndpointId>,
    /// The choice of the stage that ran before.
    pub peer: Option<&'a Pod>,
    pub rng: Rng,
}

/// What a profile chose.
pub(super) struct Ranking<'a> {
    pub profile: &'a Profile,
    /// Invariant: the first `picks` are the picks, best first, and there is at least one.
    pub candidates: Vec<Candidate<'a>>,
    picks: usize,
}

impl<'a> Ranking<'a> {
    pub(super) fn best(&self) -> &'a Facts<'a> {
        self.candidates[0].facts
    }

    pub(super) fn picks(&self) -> &[Candidate<'a>] {
        &self.candidates[..self.picks]
    }
}

impl<'a> Round<'a> {
    /// `None` if the filters leave nothing.
    pub(super) fn run(&mut self, profile: &'a Profile) -> Option<Ranking<'a>> {
        let mut candidates: Vec<_> = self.pool.iter().map(|facts| Candidate { facts, score: 0.0 }).collect();
        profile.filters.iter().for_each(|filter| filter.apply(self, &mut candidates));
        if candidates.is_empty() {
            return None;
        }
        profile.scorers.iter().for_each(|(scorer, weight)| scorer.apply(self, Tally(&mut candidates, *weight)));
        let picks = profile.picker.pick(&mut self.rng, &mut candidates);
        Some(Ranking { profile, candidates, picks })
    }
}

/// The candidates, and the weight of the scorer that has them.
pub(super) struct Tally<'t, 'a>(pub &'t mut [Candidate<'a>], f64);

impl<'a> Tally<'_, 'a> {
    /// A score that is not a number counts as 0.
    pub(super) fn add(self, mut score: impl FnMut(&Facts<'a>) -> f64) {
        for candidate in self.0 {
            let score = score(candidate.facts);
            candidate.score += if score > 0.0 { self.1 * score.min(1.0) } else { 0.0 };
        }
    }

    /// The least and the greatest.
    pub(super) fn range(&self, value: impl Fn(&Facts<'a>) -> Option<f64>) -> (f64, f64) {
        range(self.0.iter().filter_map(|candidate| value(candidate.facts)))
    }
}

pub(super) fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| (least.min(value), most.max(value)))
}

/// Where `value` lies in a range, from 0 to 1. `None` if the range is a point.
pub(super) fn position(value: f64, (least, most): (f64, f64)) -> Option<f64> {
    (most > least).then(|| (value - least) / (most - least))
}

/// Keeps those that pass, unless none would.
pub(super) fn prefer<'a>(candidates: &mut Vec<Candidate<'a>>, passes: impl Fn(&Facts<'a>) -> bool) {
    if candidates.iter().any(|candidate| passes(candidate)) {
        candidates.retain(|candidate| passes(candidate));
    }
}

/// `quotes` is in order of id.
pub(super) fn quote_of(quotes: &[Quote], id: EndpointId) -> Option<&Quote> {
    quotes.binary_search_by_key(&id, |quote| quote.endpoint).ok().map(|position| &quotes[position])
}
