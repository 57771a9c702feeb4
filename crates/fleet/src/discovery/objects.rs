//! The parts of Kubernetes' objects that discovery reads.

use kube::ResourceExt;
use kube::core::{NotUsed, Object};
use kvloom_route::Labels;
use serde::Deserialize;

use super::Endpoint;
use super::rewrite::Rule;

pub(super) const POOL_GROUP: &str = "inference.networking.k8s.io";
const ACTIVE_PORTS: [&str; 2] = ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];

/// A custom resource, which may lack its `spec`.
pub(super) type Custom<Spec> = Object<Option<Spec>, NotUsed>;
pub(super) type Pod = Object<NotUsed, PodStatus>;

/// The spec of either version of InferencePool.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PoolSpec {
    selector: Selector,
    target_ports: Vec<Port>,
    target_port_number: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
    /// The older version has the labels here.
    #[serde(flatten)]
    labels: Labels,
}

#[derive(Clone, Debug, Deserialize)]
struct Port {
    number: u16,
}

impl PoolSpec {
    /// `None` if it has no labels, and so selects no pod.
    pub(super) fn selector(&self) -> Option<String> {
        let labels = self.selector.match_labels.iter().chain(&self.selector.labels);
        labels.map(|(key, value)| format!("{key}={value}")).reduce(|all, one| format!("{all},{one}"))
    }

    pub(super) fn ports(&self) -> Vec<u16> {
        self.target_ports.iter().map(|port| port.number).chain(self.target_port_number).collect()
    }
}

/// The spec of an InferenceObjective or an InferenceModelRewrite.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PolicySpec {
    pool_ref: PoolRef,
    pub priority: Option<i32>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PoolRef {
    group: Option<String>,
    name: String,
}

impl PolicySpec {
    pub(super) fn is_for(&self, group: &str, name: &str) -> bool {
        self.pool_ref.name == name && self.pool_ref.group.as_deref().unwrap_or(POOL_GROUP) == group
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct PodStatus {
    #[serde(rename = "podIP")]
    address: String,
    #[serde(rename = "hostIP")]
    node: String,
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

/// A pod's name and address. It has none once it has ended, since the address may be another's by then.
pub(super) fn hosts(pod: &Pod) -> Vec<String> {
    let status = pod.status.clone().unwrap_or_default();
    let has_ended = ["Succeeded", "Failed"].contains(&status.phase.as_str());
    [pod.name_any(), status.address].into_iter().filter(|host| !has_ended && !host.is_empty()).collect()
}

/// A pod that is being deleted is not.
pub(super) fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions);
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|one| one.r#type == "Ready" && one.status == "True")
}

/// A pod's active ports. It has none unless it is ready.
pub(super) fn endpoints(pod: &Pod, namespace: &str, ports: &[u16]) -> Vec<Endpoint> {
    let Some(status) = pod.status.as_ref().filter(|_| is_ready(pod)) else { return Vec::new() };
    let Ok(address) = status.address.parse() else { return Vec::new() };
    let active = ACTIVE_PORTS.iter().find_map(|key| pod.annotations().get(*key));
    let is_active = |port| active.is_none_or(|list| list.split(',').any(|listed| listed.trim().parse() == Ok(port)));
    let endpoint = |(rank, &port)| Endpoint {
        name: format!("{namespace}/{}-rank-{rank}", pod.name_any()),
        pod: pod.name_any(),
        address: std::net::SocketAddr::new(address, port),
        rank,
        labels: pod.labels().clone(),
        node: status.node.parse().ok(),
    };
    ports.iter().enumerate().filter(|&(_, &port)| is_active(port)).map(endpoint).collect()
}
