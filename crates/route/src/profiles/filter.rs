//! The stages that narrow a profile's candidates.

use serde::Deserialize;

use super::cycle::{Candidate, Cycle, Facts, prefer};
use super::producers::Nearness;
use super::{ContextLength, Detector, Session, SloTier};
use crate::{Labels, Role, Subset};

/// The header in which the Gateway API Inference Extension's conformance tests name endpoints.
const TEST_SELECTION: &str = "test-epp-endpoint-selection";

#[derive(Clone, Debug)]
pub enum Filter {
    Role(Role),
    ByLabel(ByLabel),
    Labels(LabelSelector),
    PrefixAffinity(PrefixAffinity),
    Attribute(AttributeFilter),
    Topology(TopologyFilter),
    SloTier(SloTier),
    Session(Session),
    Load(LoadFilter),
    Saturation(Detector),
    ContextLength(ContextLength),
    TestSelection,
}

impl Filter {
    pub(crate) fn apply<'a>(&self, cycle: &mut Cycle<'a>, candidates: &mut Vec<Candidate<'a>>) {
        match self {
            Self::Role(role) => candidates.retain(|one| one.pod.takes(*role)),
            Self::ByLabel(ByLabel { label, valid_values, allows_no_label }) => candidates
                .retain(|one| one.pod.labels.get(label).map_or(*allows_no_label, |value| valid_values.contains(value))),
            Self::Labels(selector) => candidates.retain(|one| selector.matches(&one.pod.labels)),
            Self::PrefixAffinity(affinity) => affinity.apply(cycle, candidates),
            Self::Attribute(filter) => keep(candidates, filter.fallback_on_empty, |facts| filter.passes(facts)),
            Self::Topology(TopologyFilter { min_affinity }) => prefer(candidates, |facts| {
                let nearness = cycle.peer.and_then(|peer| cycle.topology.nearness(peer, facts.pod));
                nearness.is_some_and(|nearness| nearness <= *min_affinity)
            }),
            Self::SloTier(tier) => tier.apply(cycle, candidates),
            Self::Session(session) => {
                let bound = session.bound(cycle);
                prefer(candidates, |facts| bound == Some(facts.id));
            }
            Self::Load(LoadFilter { conditions, fallback_on_empty }) => {
                keep(candidates, *fallback_on_empty, |facts| conditions.iter().all(|limit| limit.holds(facts)));
            }
            Self::Saturation(detector) => {
                let falls_back = matches!(detector, Detector::Utilization(_));
                keep(candidates, falls_back, |facts| detector.has_headroom(cycle.now, facts.pod, facts.requests));
            }
            Self::ContextLength(filter) => {
                candidates.retain(|one| filter.admits(one.pod, cycle.request.prompt_tokens()))
            }
            Self::TestSelection => {
                let named = Subset::new(cycle.request.header(TEST_SELECTION));
                candidates.retain(|one| one.pod.is_in(Some(&named)));
            }
        }
    }
}

fn keep<'a>(candidates: &mut Vec<Candidate<'a>>, falls_back: bool, passes: impl Fn(&Facts<'a>) -> bool) {
    if falls_back { prefer(candidates, passes) } else { candidates.retain(|candidate| passes(candidate)) }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ByLabel {
    label: String,
    #[serde(default)]
    valid_values: Vec<String>,
    #[serde(default)]
    allows_no_label: bool,
}

/// Kubernetes' label selector.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LabelSelector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Requirement {
    key: String,
    operator: SetOperator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum SetOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    fn matches(&self, labels: &Labels) -> bool {
        let is_met = |Requirement { key, operator, values }: &Requirement| match (operator, labels.get(key)) {
            (SetOperator::In, value) => value.is_some_and(|value| values.contains(value)),
            (SetOperator::NotIn, value) => value.is_none_or(|value| !values.contains(value)),
            (SetOperator::Exists, value) => value.is_some(),
            (SetOperator::DoesNotExist, value) => value.is_none(),
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(is_met)
    }
}

/// Keeps the endpoints that hold most of the prompt, unless they are too far behind.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PrefixAffinity {
    affinity_threshold: f64,
    exploration_probability: f64,
    #[serde(rename = "maxTTFTPenaltyMs")]
    max_penalty_ms: f64,
    ttft_source: TtftSource,
    peak_prefill_throughput: f64,
    /// Whether it leaves out what is in a slower tier.
    #[serde(skip)]
    pub reads_memory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
enum TtftSource {
    PrefillThroughput,
    LatencyPredictor,
}

impl Default for PrefixAffinity {
    fn default() -> Self {
        Self {
            affinity_threshold: 0.8,
            exploration_probability: 0.0,
            max_penalty_ms: 18_000.0,
            ttft_source: TtftSource::PrefillThroughput,
            peak_prefill_throughput: 15_928.0,
            reads_memory: false,
        }
    }
}

impl PrefixAffinity {
    pub fn reads_forecasts(&self) -> bool {
        self.ttft_source == TtftSource::LatencyPredictor
    }

    fn apply(&self, cycle: &mut Cycle, candidates: &mut Vec<Candidate>) {
        let share = |facts: &Facts| if self.reads_memory { facts.in_memory.1 } else { facts.share };
        let is_sticky = |facts: &Facts| share(facts) >= self.affinity_threshold;
        let first_token = |one: &Candidate| match self.ttft_source {
            TtftSource::PrefillThroughput => Some(one.pod.tokens as f64 / self.peak_prefill_throughput),
            TtftSource::LatencyPredictor => one.forecast.map(|forecast| forecast.first_token),
        };
        let best = |sticky| {
            candidates.iter().filter(|one| is_sticky(one) == sticky).filter_map(first_token).min_by(f64::total_cmp)
        };
        let trails = |(sticky, other): (f64, f64)| 1000.0 * (sticky - other) > self.max_penalty_ms;
        let is_too_slow = self.max_penalty_ms > 0.0 && best(true).zip(best(false)).is_some_and(trails);
        if !is_too_slow && cycle.rng.f64() >= self.exploration_probability {
            prefer(candidates, is_sticky);
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AttributeFilter {
    attribute: String,
    #[serde(default)]
    on_missing: OnMissing,
    #[serde(default)]
    fallback_on_empty: bool,
    algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
enum OnMissing {
    #[default]
    Pass,
    Fail,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "type", deny_unknown_fields, rename_all = "lowercase")]
enum Algorithm {
    Threshold { threshold: Threshold },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Threshold {
    operator: Comparison,
    #[serde(default)]
    value: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Comparison {
    LessThan,
    LessThanOrEqual,
    GreaterThan,
    GreaterThanOrEqual,
    Equal,
    NotEqual,
}

impl AttributeFilter {
    fn passes(&self, facts: &Facts) -> bool {
        let Algorithm::Threshold { threshold: Threshold { operator, value } } = self.algorithm;
        facts.pod.attributes.get(&self.attribute).map_or(self.on_missing == OnMissing::Pass, |&own| match operator {
            Comparison::LessThan => own < value,
            Comparison::LessThanOrEqual => own <= value,
            Comparison::GreaterThan => own > value,
            Comparison::GreaterThanOrEqual => own >= value,
            Comparison::Equal => own == value,
            Comparison::NotEqual => own != value,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TopologyFilter {
    min_affinity: Nearness,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct LoadFilter {
    conditions: Vec<LoadLimit>,
    #[serde(default)]
    fallback_on_empty: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct LoadLimit {
    metric: Metric,
    #[serde(default)]
    max_value: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Metric {
    ActiveRequests,
    RunningRequests,
    WaitingQueue,
    KvCacheUtilization,
}

impl LoadLimit {
    fn holds(self, facts: &Facts) -> bool {
        let value = match self.metric {
            Metric::ActiveRequests => facts.requests as f64,
            Metric::RunningRequests => facts.pod.readings.running,
            Metric::WaitingQueue => facts.pod.readings.waiting,
            Metric::KvCacheUtilization => facts.pod.readings.kv_usage,
        };
        value <= self.max_value
    }
}
