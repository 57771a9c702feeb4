//! Routing by latency objectives. The forecasts are the router's own, learned from the replies that it sees.

use serde::Deserialize;

use super::cycle::{Candidate, Cycle, Facts, Forecast, Scores, position, prefer};
use crate::{Pod, RoutingRequest, Seconds};

/// The least score of a candidate in the tier that is scored, so that a weighted draw can reach it.
const FLOOR: f64 = 0.01;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Predictor {
    slo_buffer_factor: f64,
    pub(crate) predict_in_produce: bool,
}

impl Default for Predictor {
    fn default() -> Self {
        Self { slo_buffer_factor: 1.0, predict_in_produce: true }
    }
}

impl Predictor {
    pub(crate) fn forecast(self, request: &RoutingRequest, pod: &Pod, first_token: Seconds) -> Forecast {
        let later =
            request.token_target.zip(pod.token_time).map(|(target, time)| target * self.slo_buffer_factor - time);
        let first = match (request.first_token_target, request.token_target) {
            (None, Some(_)) => 0.0,
            (target, _) => target.unwrap_or(0.0) - first_token,
        };
        Forecast { first_token, headroom: [first, later.unwrap_or(0.0)] }
    }
}

pub(crate) fn meets_objectives(facts: &Facts) -> bool {
    facts.forecast.is_some_and(|forecast| forecast.headroom.iter().all(|&headroom| headroom >= 0.0))
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SloTier {
    epsilon_explore_neg: f64,
}

impl Default for SloTier {
    fn default() -> Self {
        Self { epsilon_explore_neg: 0.01 }
    }
}

impl SloTier {
    pub(crate) fn apply(self, cycle: &mut Cycle, candidates: &mut Vec<Candidate>) {
        let explores = cycle.rng.f64() < self.epsilon_explore_neg;
        prefer(candidates, |facts| meets_objectives(facts) != explores);
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LatencyScorer {
    ttft_weight: f64,
    tpot_weight: f64,
    headroom_selection_strategy: Strategy,
    #[serde(rename = "compositeKVWeight")]
    composite_kv_weight: f64,
    composite_queue_weight: f64,
    composite_prefix_weight: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    Least,
    Most,
}

impl Default for LatencyScorer {
    fn default() -> Self {
        Self {
            ttft_weight: 0.8,
            tpot_weight: 0.2,
            headroom_selection_strategy: Strategy::Least,
            composite_kv_weight: 1.0,
            composite_queue_weight: 1.0,
            composite_prefix_weight: 1.0,
        }
    }
}

/// Best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Meets,
    Idle,
    MissesLater,
    MissesFirst,
    MissesBoth,
}

fn tier(facts: &Facts) -> Option<Tier> {
    Some(match facts.forecast?.headroom.map(|headroom| headroom < 0.0) {
        [false, false] => Tier::Meets,
        _ if facts.requests == 0 => Tier::Idle,
        [false, true] => Tier::MissesLater,
        [true, false] => Tier::MissesFirst,
        [true, true] => Tier::MissesBoth,
    })
}

impl LatencyScorer {
    /// Only the best tier is scored, by the size of its headrooms.
    pub(crate) fn apply(&self, scores: Scores) {
        let Some(best) = scores.0.iter().filter_map(|one| tier(one)).min() else { return self.by_load(scores) };
        let sizes = |facts: &Facts| Some(facts.forecast.filter(|_| tier(facts) == Some(best))?.headroom.map(f64::abs));
        let ranges = [0, 1].map(|which| scores.range(|facts| Some(sizes(facts)?[which])));
        let wants_most = best == Tier::Meets && self.headroom_selection_strategy == Strategy::Most;
        scores.add(|facts| {
            let Some(sizes) = sizes(facts) else { return 0.0 };
            let size = match [0, 1].map(|which| position(sizes[which], ranges[which])) {
                [Some(first), Some(later)] => mean([(self.ttft_weight, first), (self.tpot_weight, later)]),
                [first, later] => first.or(later).unwrap_or(0.5),
            };
            FLOOR.max(if wants_most { size } else { 1.0 - size })
        });
    }

    fn by_load(&self, scores: Scores) {
        let (_, longest) = scores.range(|facts| Some(facts.pod.readings.waiting));
        scores.add(|Facts { pod, share, .. }| {
            mean([
                (self.composite_kv_weight, 1.0 - pod.readings.kv_usage),
                (self.composite_queue_weight, 1.0 - position(pod.readings.waiting, (0.0, longest)).unwrap_or(0.0)),
                (self.composite_prefix_weight, *share),
            ])
        });
    }
}

/// The weighted mean of `(weight, value)` terms. With no weight at all, it is the first value.
fn mean<const N: usize>(terms: [(f64, f64); N]) -> f64 {
    let total: f64 = terms.iter().map(|(weight, _)| weight).sum();
    if total > 0.0 { terms.iter().map(|(weight, value)| weight * value).sum::<f64>() / total } else { terms[0].1 }
}
