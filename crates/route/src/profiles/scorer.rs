//! The stages that give each candidate a score from 0 to 1.

use std::num::NonZeroU64;

use serde::Deserialize;

use super::cycle::{Candidate, Cycle, Facts, Scores, position, quote_of, range};
use super::producers::Nearness;
use super::{LatencyScorer, Session};
use crate::{Pod, Seconds, Tokens};

/// Keeps the ratio of two tiny prices near 1.
const LEAST_PRICE: Seconds = 1e-3;

#[derive(Clone, Debug)]
pub enum Scorer {
    /// The default policy's lowest price over this candidate's.
    Cost,
    Prefix(PrefixScorer),
    Queue,
    RunningRequests,
    KvUsage,
    LoadAware {
        threshold: NonZeroU64,
    },
    TokenLoad {
        threshold: NonZeroU64,
    },
    ActiveRequest(ActiveRequest),
    LoraAffinity,
    NoHitLru {
        size: usize,
    },
    Session(Session),
    Attribute(AttributeScorer),
    Topology,
    Media,
    Latency(LatencyScorer),
    HeaderLabel(HeaderLabel),
    ContextLength(ContextLength),
}

impl Scorer {
    pub(crate) fn apply<'a>(&self, cycle: &Cycle<'a>, scores: Scores<'_, 'a>) {
        let request = cycle.request;
        match self {
            Self::Cost => cost(cycle, scores),
            Self::Prefix(scorer) => scores.add(|facts| scorer.score(cycle, facts)),
            Self::Queue => fewest(scores, |facts| facts.pod.readings.waiting),
            Self::RunningRequests => fewest(scores, |facts| facts.pod.readings.running),
            Self::KvUsage => scores.add(|facts| 1.0 - facts.pod.readings.kv_usage),
            Self::LoadAware { threshold } => {
                scores.add(|facts| 0.5 * (1.0 - facts.pod.readings.waiting / threshold.get() as f64));
            }
            Self::TokenLoad { threshold } => {
                scores.add(|facts| 1.0 - (facts.pod.tokens + facts.uncached) as f64 / threshold.get() as f64);
            }
            Self::ActiveRequest(ActiveRequest { idle_threshold, max_busy_score }) => {
                let (_, most) = scores.range(|facts| Some(facts.requests as f64));
                let busy = |requests| max_busy_score * (most - requests as f64) / most;
                scores.add(|facts| if facts.requests <= *idle_threshold { 1.0 } else { busy(facts.requests) });
            }
            Self::LoraAffinity => scores.add(|facts| adapter_fit(facts.pod, request.model.as_ref())),
            Self::NoHitLru { size } => least_recent(scores, *size),
            Self::Session(session) => {
                let bound = session.bound(cycle);
                scores.add(|facts| (bound == Some(facts.id)).into());
            }
            Self::Attribute(scorer) => scorer.apply(scores),
            Self::Topology => {
                scores.add(|facts| match cycle.peer.and_then(|peer| cycle.topology.nearness(peer, facts.pod)) {
                    Some(Nearness::Host) => 1.0,
                    Some(Nearness::Rack) => 0.2,
                    Some(Nearness::Zone) => 0.05,
                    Some(Nearness::Region) => 0.02,
                    None => 0.0,
                });
            }
            Self::Media => {
                let media = &request.prompt.attachments;
                let held = |pod: &Pod| media.iter().filter(|item| pod.media.contains(*item)).count();
                scores.add(|facts| held(facts.pod) as f64 / media.len() as f64);
            }
            Self::Latency(scorer) => scorer.apply(scores),
            Self::HeaderLabel(HeaderLabel { header_name, label_key, .. }) => {
                let wanted = request.header(header_name);
                scores.add(|facts| (wanted.is_some() && facts.pod.label(label_key) == wanted).into());
            }
            Self::ContextLength(scorer) => scores.add(|facts| scorer.score(facts.pod, request.prompt_tokens())),
        }
    }
}

fn cost(cycle: &Cycle, scores: Scores) {
    let is_candidate = |id| scores.0.binary_search_by_key(&id, |one| one.id).is_ok();
    let quotes = cycle.balancer.price(cycle.now, cycle.request, is_candidate);
    let (lowest, _) = range(quotes.iter().map(|quote| quote.cost));
    let score = |cost: f64| (lowest + LEAST_PRICE) / (cost + LEAST_PRICE);
    scores.add(|facts| quote_of(&quotes, facts.id).map_or(0.0, |quote| score(quote.cost)));
}

fn fewest<'a>(scores: Scores<'_, 'a>, count: impl Fn(&Facts<'a>) -> f64) {
    let range = scores.range(|facts| Some(count(facts)));
    scores.add(|facts| 1.0 - position(count(facts), range).unwrap_or(0.0));
}

fn adapter_fit(pod: &Pod, model: Option<&String>) -> f64 {
    let (running, waiting) = (&pod.readings.running_adapters, &pod.readings.waiting_adapters);
    if model.is_some_and(|model| running.contains(model)) {
        1.0
    } else if running.len() + waiting.len() < pod.readings.max_adapters {
        0.8
    } else if model.is_some_and(|model| waiting.contains(model)) {
        0.6
    } else {
        0.0
    }
}

/// Whether no candidate holds any of the prompt.
pub(crate) fn is_cold(candidates: &[Candidate]) -> bool {
    candidates.iter().all(|candidate| candidate.matched == 0)
}

/// Only the last `size` endpoints to be given a cold request are remembered.
fn least_recent(scores: Scores, size: usize) {
    if !is_cold(scores.0) {
        return scores.add(|_| 0.5);
    }
    let mut used: Vec<_> = scores.0.iter().map(|one| one.pod.last_cold).filter(|&turn| turn > 0).collect();
    used.sort_unstable();
    let used = &used[used.len().saturating_sub(size)..];
    let (unused, last_rank) = (scores.0.len() - used.len(), (scores.0.len() - 1).max(1));
    let mut unused_ranks = 0..;
    scores.add(|facts| {
        let rank = used.binary_search(&facts.pod.last_cold).ok().map(|age| unused + age);
        1.0 - rank.or_else(|| unused_ranks.next()).unwrap_or(0) as f64 / last_rank as f64
    });
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PrefixScorer {
    match_length_weight: f64,
    match_length_scale_tokens: NonZeroU64,
    /// Whether it scores the place of the request's burst, and not the index.
    #[serde(skip)]
    pub reads_burst: bool,
    /// Whether it leaves out what is in a slower tier.
    #[serde(skip)]
    pub reads_memory: bool,
}

impl Default for PrefixScorer {
    fn default() -> Self {
        let scale = NonZeroU64::new(8192).expect("it is not zero");
        Self { match_length_weight: 0.0, match_length_scale_tokens: scale, reads_burst: false, reads_memory: false }
    }
}

impl PrefixScorer {
    fn score(&self, cycle: &Cycle, facts: &Facts) -> f64 {
        let (share, matched) = match self.reads_burst {
            false if self.reads_memory => (facts.in_memory.1, facts.in_memory.0),
            false => (facts.share, facts.matched),
            true if cycle.burst == Some(facts.id) => (1.0, cycle.request.prompt_tokens()),
            true => (0.0, 0),
        };
        let length = (matched as f64 / self.match_length_scale_tokens.get() as f64).min(1.0);
        (1.0 - self.match_length_weight) * share + self.match_length_weight * length * length
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ActiveRequest {
    idle_threshold: u64,
    max_busy_score: f64,
}

impl Default for ActiveRequest {
    fn default() -> Self {
        Self { idle_threshold: 0, max_busy_score: 1.0 }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AttributeScorer {
    attribute_key: String,
    algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Algorithm {
    r#type: Direction,
    #[serde(default)]
    normalization: Normalization,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Direction {
    #[serde(rename = "linear_lower_is_better")]
    Lower,
    #[serde(rename = "linear_higher_is_better")]
    Higher,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Normalization {
    fixed_range: Option<FixedRange>,
    #[serde(rename = "adaptiveRange")]
    _adaptive: Option<serde::de::IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FixedRange {
    min: f64,
    max: f64,
}

impl AttributeScorer {
    fn apply(&self, scores: Scores) {
        let value = |facts: &Facts| facts.pod.attributes.get(&self.attribute_key).copied();
        let fixed = self.algorithm.normalization.fixed_range;
        let range = fixed.map_or_else(|| scores.range(value), |FixedRange { min, max }| (min, max));
        scores.add(|facts| match (value(facts).map(|value| position(value, range)), self.algorithm.r#type) {
            (None, _) => 0.0,
            (Some(None), _) => 1.0,
            (Some(Some(position)), Direction::Lower) => 1.0 - position,
            (Some(Some(position)), Direction::Higher) => position,
        });
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HeaderLabel {
    header_name: String,
    label_key: String,
    stamp_response_header: Option<bool>,
}

impl HeaderLabel {
    /// The header that tells a coordinator the label of the pod that served, for the request's next leg to prefer.
    pub(crate) fn reply_header(&self, served: &Pod) -> Option<(String, String)> {
        let value = served.label(&self.label_key).filter(|_| self.stamp_response_header != Some(false))?;
        Some((self.header_name.to_ascii_lowercase(), value.to_owned()))
    }
}

/// Prefers the pods whose label, `LOW-HIGH`, fits the prompt's length most tightly.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ContextLength {
    label: String,
    pub enable_filtering: bool,
}

impl Default for ContextLength {
    fn default() -> Self {
        Self { label: "llm-d.ai/context-length-range".into(), enable_filtering: false }
    }
}

impl ContextLength {
    /// `None` without the label, and `Some(None)` if it is malformed.
    fn range(&self, pod: &Pod) -> Option<Option<(Tokens, Tokens)>> {
        let bounds = pod.label(&self.label)?.split_once('-');
        Some(bounds.and_then(|(low, high)| low.trim().parse().ok().zip(high.trim().parse().ok())))
    }

    pub(crate) fn admits(&self, pod: &Pod, tokens: Tokens) -> bool {
        self.range(pod).is_none_or(|range| range.is_some_and(|(low, high)| (low..=high).contains(&tokens)))
    }

    fn score(&self, pod: &Pod, tokens: Tokens) -> f64 {
        match self.range(pod) {
            None => 0.5,
            Some(None) => 0.0,
            Some(Some((low, high))) if (low..=high).contains(&tokens) => {
                let width = (high - low) as f64;
                let headroom = if high > low { (high - tokens) as f64 / width } else { 1.0 };
                0.3 + 0.7 * (0.7 / (1.0 + width / 1e4) + 0.3 * headroom)
            }
            Some(Some((low, high))) => 0.3 / (1.0 + tokens.abs_diff(low).min(tokens.abs_diff(high)) as f64 / 1e3),
        }
    }
}
