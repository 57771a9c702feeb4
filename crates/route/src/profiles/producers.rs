//! The settings of llm-d's data producers, which work out the facts that filters and scorers read.

use serde::Deserialize;

use crate::{Pod, PrefixMatch, RoutingRequest, Tokens};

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
    pub(crate) fn publish(self, mut prefix: PrefixMatch, exact: bool) -> (PrefixMatch, f64) {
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
pub struct InFlightLoad {
    pub(crate) add_estimated_output_tokens: bool,
    output_ratio: f64,
    max_estimated_output_tokens: Option<Tokens>,
}

impl Default for InFlightLoad {
    fn default() -> Self {
        Self { add_estimated_output_tokens: false, output_ratio: 1.5, max_estimated_output_tokens: None }
    }
}

impl InFlightLoad {
    pub(crate) fn output(self, request: &RoutingRequest) -> Option<Tokens> {
        let estimate = (self.output_ratio * request.prompt_tokens() as f64).round().min(u32::MAX.into()) as Tokens;
        let caps = [request.max_output, self.max_estimated_output_tokens].into_iter().flatten();
        self.add_estimated_output_tokens.then(|| caps.fold(estimate, Tokens::min))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PeerSource {
    pub(crate) min_cached_token_delta: Tokens,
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
pub(crate) enum Nearness {
    #[default]
    Host,
    Rack,
    Zone,
    Region,
}

impl TopologyLabels {
    pub(crate) fn nearness(&self, one: &Pod, other: &Pod) -> Option<Nearness> {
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
