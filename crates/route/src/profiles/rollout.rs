//! Keeps all legs of a request on one revision of a DisaggregatedSet, since two revisions' KV may not be compatible.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde::Deserialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::cycle::Facts;
use crate::{Labels, Pod, Rejection, RoutingRequest};

/// The headers that tell which requests are legs of one, in order of preference.
const DECISION_HEADERS: [&str; 2] = [RolloutScreener::DECISION_HEADER, "x-request-id"];

/// llm-d's `disaggregatedset-rollout-screener`. It narrows the pool once for each request, before any profile runs.
#[derive(Clone, Debug)]
pub struct RolloutScreener {
    /// The label selector of the pods to count, which may lie outside the pool.
    pub scope: String,
    pub gating: RevisionGating,
    pub selectors: Vec<HeaderSelector>,
}

#[derive(Clone, Debug)]
pub struct RevisionGating {
    pub mode: GatingMode,
    /// A revision gets requests only while it has a ready pod of each of these roles.
    pub required_roles: Vec<String>,
    pub revision_label: String,
    pub role_label: String,
}

/// What a revision's share of the requests is proportional to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GatingMode {
    /// Its ready pods of all required roles.
    Sum,
    /// Its ready pods of the role that has the most in all complete revisions together.
    MaxRole,
    /// No revision is chosen.
    Disabled,
}

/// A reply's header that gives a label of the pod that served.
#[derive(Clone, Debug)]
pub struct HeaderSelector {
    pub header: String,
    pub label: String,
    /// Whether a request that has the header may go only to pods with that label.
    pub is_strict: bool,
}

/// Each revision's share of new requests, from 0 to 1.
pub(crate) type Shares = BTreeMap<String, f64>;

impl RolloutScreener {
    /// The usual header of a revision, in requests and in replies.
    pub const REVISION_HEADER: &str = "x-llm-d-disagg-revision";
    /// The header whose value a coordinator makes the same for all legs of one request.
    pub const DECISION_HEADER: &str = "x-llm-d-revision-decision-id";

    /// `pods` has the labels of every ready pod in the scope.
    pub(crate) fn shares(&self, pods: &[Labels]) -> Shares {
        let RevisionGating { mode, required_roles, revision_label, role_label } = &self.gating;
        let mut counts = BTreeMap::<&String, Vec<u32>>::new();
        for labels in pods.iter().filter(|_| *mode != GatingMode::Disabled) {
            let Some(revision) = labels.get(revision_label) else { continue };
            let by_role = counts.entry(revision).or_insert_with(|| vec![0; required_roles.len()]);
            if let Some(role) = required_roles.iter().position(|role| labels.get(role_label) == Some(role)) {
                by_role[role] += 1;
            }
        }
        counts.values_mut().filter(|by_role| by_role.contains(&0)).for_each(|by_role| by_role.fill(0));
        let total_of = |role: &usize| counts.values().map(|by_role| by_role[*role]).sum::<u32>();
        // Of equals, the last is taken, and the first listed should be.
        let largest = (0..required_roles.len()).rev().max_by_key(total_of).filter(|_| *mode == GatingMode::MaxRole);
        let weight = |by_role: &Vec<u32>| largest.map_or_else(|| by_role.iter().sum(), |role| by_role[role]);
        let total = counts.values().map(weight).sum::<u32>().max(1);
        let share = |by_role| f64::from(weight(by_role)) / f64::from(total);
        counts.iter().map(|(&revision, by_role)| (revision.clone(), share(by_role))).collect()
    }

    /// Leaves the endpoints of one revision: that of `peer`, which has another leg of the request, or else a drawn one.
    pub(crate) fn screen(
        &self,
        pool: &mut Vec<Facts>,
        request: &RoutingRequest,
        shares: &Shares,
        peer: Option<&Pod>,
        rng: &mut Rng,
    ) -> Result<(), Rejection> {
        for selector in self.selectors.iter().filter(|selector| selector.is_strict) {
            if let Some(wanted) = request.header(&selector.header) {
                pool.retain(|facts| facts.pod.label(&selector.label) == Some(wanted));
            }
        }
        if self.gating.mode != GatingMode::Disabled {
            let label = &self.gating.revision_label;
            let id = DECISION_HEADERS.iter().find_map(|name| request.header(name));
            let seed = id.map_or_else(|| rng.u64(..), |id| xxh3_64(id.as_bytes()));
            let is_present = |revision: &str| pool.iter().any(|facts| facts.pod.label(label) == Some(revision));
            let chosen = peer.map_or_else(|| draw(shares, seed, is_present), |peer| peer.label(label));
            pool.retain(|facts| chosen.is_some() && facts.pod.label(label) == chosen);
        }
        if pool.is_empty() { Err(Rejection::NoEndpoint) } else { Ok(()) }
    }

    pub(crate) fn reply_headers(&self, served: &Pod) -> impl Iterator<Item = (String, String)> {
        self.selectors.iter().filter_map(|one| Some((one.header.clone(), served.label(&one.label)?.to_owned())))
    }
}

/// Weighted rendezvous hashing. Replicas give the same seed the same revision without sharing any state, and a change
/// of the shares moves the fewest seeds that it can.
fn draw(shares: &Shares, seed: u64, is_present: impl Fn(&str) -> bool) -> Option<&str> {
    let open = shares.iter().filter(|&(revision, &share)| share > 0.0 && is_present(revision));
    let arrivals = open.map(|(revision, share)| {
        let uniform = (xxh3_64_with_seed(revision.as_bytes(), seed) as f64 + 1.0) / u64::MAX as f64;
        (-uniform.ln() / share, revision.as_str())
    });
    arrivals.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, revision)| revision)
}
