//! A scheduling profile, which ranks the endpoints for one leg.

use super::cycle::{Candidate, Cycle, Facts, Scores};
use super::{Filter, Picker, Scorer, Session};

/// Filters in order, then a weighted sum of scores, then a picker.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub name: String,
    pub filters: Vec<Filter>,
    pub scorers: Vec<(Scorer, f64)>,
    pub picker: Picker,
}

impl Profile {
    /// `None` if the filters leave no endpoint.
    pub(crate) fn run<'a>(&'a self, cycle: &mut Cycle<'a>) -> Option<Ranking<'a>> {
        let mut candidates: Vec<_> = cycle.pool.iter().map(|facts| Candidate { facts, score: 0.0 }).collect();
        self.filters.iter().for_each(|filter| filter.apply(cycle, &mut candidates));
        if candidates.is_empty() {
            return None;
        }
        self.scorers.iter().for_each(|(scorer, weight)| scorer.apply(cycle, Scores(&mut candidates, *weight)));
        let picks = self.picker.pick(&mut cycle.rng, &mut candidates);
        Some(Ranking { profile: self, candidates, picks })
    }

    /// Its session affinity plugins, be they filters or scorers.
    pub(crate) fn sessions(&self) -> impl Iterator<Item = &Session> {
        let filters =
            self.filters.iter().filter_map(|one| if let Filter::Session(own) = one { Some(own) } else { None });
        filters.chain(
            self.scorers.iter().filter_map(|one| if let Scorer::Session(own) = &one.0 { Some(own) } else { None }),
        )
    }
}

/// What a profile chose.
pub(crate) struct Ranking<'a> {
    pub profile: &'a Profile,
    /// Invariant: the first `picks` are the picks, best first, and there is at least one.
    pub candidates: Vec<Candidate<'a>>,
    picks: usize,
}

impl<'a> Ranking<'a> {
    pub(crate) fn best(&self) -> &'a Facts<'a> {
        self.candidates[0].facts
    }

    /// The headers by which the profile's scorers tell the client a label of the best pick.
    pub(crate) fn label_headers(&self) -> impl Iterator<Item = (String, String)> {
        self.profile.scorers.iter().filter_map(|(scorer, _)| match scorer {
            Scorer::HeaderLabel(own) => own.reply_header(self.best().pod),
            _ => None,
        })
    }

    pub(crate) fn picks(&self) -> &[Candidate<'a>] {
        &self.candidates[..self.picks]
    }
}
