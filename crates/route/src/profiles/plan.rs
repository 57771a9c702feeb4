//! A config, compiled.

use serde::Deserialize;

use super::{
    Admitter, Burst, Detector, Filter, FlowControl, Handler, Job, Picker, Pod, Predictor, Scorer, Utilization,
};
use crate::{PrefixMatch, RouterConfig, Tokens};

/// The default is kvloom's own policy.
#[derive(Clone, Debug)]
pub struct Plan {
    pub handler: Handler,
    pub profiles: Vec<Profile>,
    /// Requests go to this port of the chosen pod, which hands them to the chosen rank.
    pub primary_port: Option<u16>,
    pub admitters: Vec<Admitter>,
    pub detector: Detector,
    pub flow_control: Option<FlowControl>,
    pub blocks: PrefixBlocks,
    pub in_flight: InFlight,
    pub burst: Option<Burst>,
    pub predictor: Option<Predictor>,
    pub peer_source: Option<PeerSource>,
    pub topology: TopologyLabels,
    /// How many images or sounds a worker's encoder cache holds.
    pub media_items: usize,
    pub emit_scores: bool,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            handler: Handler::Policy(RouterConfig::default()),
            profiles: Vec::new(),
            primary_port: None,
            admitters: Vec::new(),
            detector: Detector::Utilization(Utilization::default()),
            flow_control: None,
            blocks: PrefixBlocks::default(),
            in_flight: InFlight::default(),
            burst: None,
            predictor: None,
            peer_source: None,
            topology: TopologyLabels::default(),
            media_items: 2048,
            emit_scores: false,
        }
    }
}

/// Filters in order, then a weighted sum of scores, then a picker.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub name: String,
    pub filters: Vec<Filter>,
    pub scorers: Vec<(Scorer, f64)>,
    pub picker: Picker,
}

/// How coarsely profiles see the approximate index. Without that, prompts that share a few words would herd.
#[derive(Clone, Copy, Debug)]
pub struct PrefixBlocks {
    pub tokens: Tokens,
    /// A prompt that matches this far counts as matching wholly.
    pub most_tokens: Tokens,
}

impl Default for PrefixBlocks {
    fn default() -> Self {
        Self { tokens: 64, most_tokens: 131_072 }
    }
}

impl PrefixBlocks {
    /// The match as every stage reads it, and its share of the prompt. An `exact` one is in whole blocks already.
    pub(super) fn publish(self, mut prefix: PrefixMatch, exact: bool) -> (PrefixMatch, f64) {
        if prefix.matched == 0 {
            return (prefix, 0.0);
        }
        if exact {
            return (prefix, prefix.matched as f64 / prefix.total as f64);
        }
        if prefix.matched < prefix.total {
            prefix.matched -= prefix.leading() % self.tokens;
        }
        let blocks = |tokens: Tokens| tokens.min(self.most_tokens).div_ceil(self.tokens) as f64;
        (prefix, blocks(prefix.matched) / blocks(prefix.total))
    }
}

/// How a request's tokens count while it is in flight.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct InFlight {
    add_estimated_output_tokens: bool,
    output_ratio: f64,
    max_estimated_output_tokens: Option<Tokens>,
}

impl Default for InFlight {
    fn default() -> Self {
        Self { add_estimated_output_tokens: false, output_ratio: 1.5, max_estimated_output_tokens: None }
    }
}

impl InFlight {
    pub(super) fn output(self, job: &Job) -> Option<Tokens> {
        let estimate = (self.output_ratio * job.prompt_tokens() as f64).round().min(u32::MAX.into()) as Tokens;
        let caps = [job.max_output, self.max_estimated_output_tokens].into_iter().flatten();
        self.add_estimated_output_tokens.then(|| caps.fold(estimate, Tokens::min))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PeerSource {
    pub(super) min_cached_token_delta: Tokens,
}

impl Default for PeerSource {
    fn default() -> Self {
        Self { min_cached_token_delta: 1 }
    }
}

/// The labels that say where a pod is.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TopologyLabels {
    hostname: String,
    rack: String,
    zone: String,
    region: String,
}

impl Default for TopologyLabels {
    fn default() -> Self {
        let [rack, zone, region] = ["rack", "zone", "region"].map(|name| format!("topology.kubernetes.io/{name}"));
        Self { hostname: "kubernetes.io/hostname".into(), rack, zone, region }
    }
}

/// Closest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Nearness {
    #[default]
    Host,
    Rack,
    Zone,
    Region,
}

impl TopologyLabels {
    pub(super) fn nearness(&self, one: &Pod, other: &Pod) -> Option<Nearness> {
        let levels = [
            (&self.hostname, Nearness::Host),
            (&self.rack, Nearness::Rack),
            (&self.zone, Nearness::Zone),
            (&self.region, Nearness::Region),
        ];
        let is_shared = |key: &str| one.label(key).is_some_and(|value| other.label(key) == Some(value));
        levels.into_iter().find(|(key, _)| is_shared(key)).map(|(_, level)| level)
    }
}
