//! The file's own shape. One set of types reads all three versions, and `upgrade` leaves only the newest's fields.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Fault;
use crate::fault::drop_nulls;
use crate::units::{Quantity, Time};

const NEWEST: &str = "llm-d.ai/v1";
const VERSIONS: [&str; 3] = [NEWEST, "llm-d.ai/v1alpha1", "inference.networking.x-k8s.io/v1alpha1"];
const KIND: &str = "EndpointPickerConfig";
const FLOW_CONTROL: &str = "flowControl";
/// A follower always keeps its pool filled.
const GATES: [&str; 2] = [FLOW_CONTROL, "haPopulateNonLeaderDatastore"];

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Document {
    api_version: String,
    kind: String,
    metadata: Option<Value>,
    feature_gates: Vec<String>,
    pub plugins: Vec<PluginSpec>,
    pub scheduling_profiles: Vec<ProfileSpec>,
    pub request_handler: RequestHandler,
    pub data_layer: DataLayerSpec,
    pub flow_control: FlowSpec,
    saturation_detector: Option<Reference>,
    parser: Option<Reference>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PluginSpec {
    pub r#type: String,
    #[serde(default)]
    pub name: String,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub parameters: Map<String, Value>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Reference {
    pub plugin_ref: String,
    /// Where it is written, if `upgrade` has moved it.
    #[serde(skip)]
    moved_from: Option<&'static str>,
}

impl Reference {
    pub(crate) fn to(name: &str) -> Self {
        Self { plugin_ref: name.to_owned(), moved_from: None }
    }

    /// The place of its name, given its own.
    pub(crate) fn place(&self, path: &str) -> String {
        format!("{}.pluginRef", self.moved_from.unwrap_or(path))
    }

    fn moved(self, from: &'static str) -> Self {
        Self { moved_from: Some(from), ..self }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProfileSpec {
    pub name: String,
    #[serde(default)]
    pub plugins: Vec<Weighted>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Weighted {
    pub plugin_ref: String,
    pub weight: Option<f64>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct RequestHandler {
    pub parsers: Vec<Reference>,
    pub propagate_priority: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct DataLayerSpec {
    pub inject_defaults: Option<bool>,
    pub sources: Vec<SourceSpec>,
    pub discovery: Option<Discovery>,
    cross_replica: Option<CrossReplica>,
    peer_discovery: Option<Reference>,
    cross_replica_syncer_plugin_ref: Option<String>,
    cross_replica_sync_interval: Option<Time>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct SourceSpec {
    pub plugin_ref: String,
    #[serde(default)]
    pub extractors: Vec<Reference>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Discovery {
    pub endpoints: Option<Reference>,
    peers: Option<Reference>,
    plugin_ref: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct CrossReplica {
    syncer_plugin_ref: Option<String>,
    sync_interval: Option<Time>,
    publish_timeout: Option<Time>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct FlowSpec {
    pub max_bytes: Option<Quantity>,
    pub max_requests: Option<Quantity>,
    #[serde(rename = "defaultRequestTTL")]
    pub ttl: Option<Time>,
    #[serde(rename = "noEndpointRequestTTL")]
    pub empty_pool_ttl: Option<Time>,
    pub priority_bands: Vec<BandSpec>,
    pub default_priority_band: Option<BandSpec>,
    pub default_negative_priority_band: Option<BandSpec>,
    pub usage_limit_policy_plugin_ref: Option<String>,
    pub saturation_detector: Option<Reference>,
    pub enable_eviction: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct BandSpec {
    pub priority: Option<i32>,
    pub max_bytes: Option<Quantity>,
    pub max_requests: Option<Quantity>,
    pub fairness_policy_ref: Option<String>,
    pub ordering_policy_ref: Option<String>,
    #[serde(rename = "defaultRequestTTL")]
    pub ttl: Option<Time>,
}

impl Document {
    pub(crate) fn upgrade(mut self) -> Result<Self, Fault> {
        if self.kind != KIND {
            return Err(Fault::new("kind", format!("it must be {KIND}, not {:?}", self.kind)));
        }
        if !VERSIONS.contains(&self.api_version.as_str()) {
            let message = format!("it must be one of {}, not {:?}", VERSIONS.join(", "), self.api_version);
            return Err(Fault::new("apiVersion", message));
        }
        self.refuse_other_versions_fields()?;
        self.refuse_peers()?;
        self.has_flow_control()?;

        self.api_version = NEWEST.to_owned();
        (self.data_layer.cross_replica, self.data_layer.cross_replica_sync_interval) = (None, None);
        self.data_layer.cross_replica_syncer_plugin_ref = None;
        let old_detector = self.saturation_detector.take().map(|old| old.moved("saturationDetector"));
        self.flow_control.saturation_detector = self.flow_control.saturation_detector.take().or(old_detector);
        if let Some(old) = self.parser.take().filter(|_| self.request_handler.parsers.is_empty()) {
            self.request_handler.parsers.push(old.moved("parser"));
        }
        if let Some(discovery) = &mut self.data_layer.discovery
            && let Some(name) = discovery.plugin_ref.take()
        {
            discovery.endpoints = Some(Reference::to(&name).moved("dataLayer.discovery"));
        }
        Ok(self)
    }

    pub(crate) fn has_flow_control(&self) -> Result<bool, Fault> {
        self.feature_gates.iter().enumerate().try_fold(false, |is_on, (position, gate)| {
            let fault = |message| Fault::new(format!("featureGates[{position}]"), message);
            let (name, value) = gate.split_once('=').unwrap_or((gate, "true"));
            if !GATES.contains(&name.trim()) {
                return Err(fault(format!("unknown feature gate `{name}`; the gates are {}", GATES.join(", "))));
            }
            let value = value
                .trim()
                .to_lowercase()
                .parse()
                .map_err(|_| fault(format!("`{value}` is neither true nor false")))?;
            Ok(if name.trim() == FLOW_CONTROL { value } else { is_on })
        })
    }

    /// The document as JSON, which is YAML too.
    pub(crate) fn print(&self) -> String {
        let mut value = serde_json::to_value(self).expect("its keys are strings");
        drop_nulls(&mut value);
        format!("{value:#}")
    }

    fn refuse_other_versions_fields(&self) -> Result<(), Fault> {
        let (data, flow) = (&self.data_layer, &self.flow_control);
        let discovery = |has: fn(&Discovery) -> bool| data.discovery.as_ref().is_some_and(has);
        let has_ttl = |band: &Option<BandSpec>| band.as_ref().is_some_and(|band| band.ttl.is_some());
        let timed_band = flow.priority_bands.iter().position(|band| band.ttl.is_some());
        let timed_band_path = format!("flowControl.priorityBands[{}].defaultRequestTTL", timed_band.unwrap_or(0));
        let foreign: &[(&str, bool)] = if self.api_version == NEWEST {
            &[
                ("saturationDetector", self.saturation_detector.is_some()),
                ("parser", self.parser.is_some()),
                ("dataLayer.discovery.pluginRef", discovery(|own| own.plugin_ref.is_some())),
                ("dataLayer.peerDiscovery", data.peer_discovery.is_some()),
                ("dataLayer.crossReplicaSyncerPluginRef", data.cross_replica_syncer_plugin_ref.is_some()),
                ("dataLayer.crossReplicaSyncInterval", data.cross_replica_sync_interval.is_some()),
            ]
        } else {
            &[
                ("dataLayer.discovery.endpoints", discovery(|own| own.endpoints.is_some())),
                ("dataLayer.discovery.peers", discovery(|own| own.peers.is_some())),
                ("dataLayer.crossReplica", data.cross_replica.is_some()),
                ("requestHandler.propagatePriority", self.request_handler.propagate_priority.is_some()),
                ("flowControl.defaultPriorityBand.defaultRequestTTL", has_ttl(&flow.default_priority_band)),
                (
                    "flowControl.defaultNegativePriorityBand.defaultRequestTTL",
                    has_ttl(&flow.default_negative_priority_band),
                ),
                (&timed_band_path, timed_band.is_some()),
            ]
        };
        refuse_first(foreign, &format!("unknown field in {}; it belongs to another apiVersion", self.api_version))
    }

    fn refuse_peers(&self) -> Result<(), Fault> {
        let data = &self.data_layer;
        let is_named = |name: Option<&String>| name.is_some_and(|name| !name.is_empty());
        let syncer = data.cross_replica.as_ref().and_then(|own| own.syncer_plugin_ref.as_ref());
        let settings = [
            ("dataLayer.peerDiscovery", data.peer_discovery.is_some()),
            ("dataLayer.discovery.peers", data.discovery.as_ref().is_some_and(|own| own.peers.is_some())),
            ("dataLayer.crossReplicaSyncerPluginRef", is_named(data.cross_replica_syncer_plugin_ref.as_ref())),
            ("dataLayer.crossReplica.syncerPluginRef", is_named(syncer)),
        ];
        refuse_first(&settings, "kvloom's replicas share no state; use leader election")
    }
}

fn refuse_first(settings: &[(&str, bool)], message: &str) -> Result<(), Fault> {
    settings.iter().find(|(_, is_set)| *is_set).map_or(Ok(()), |&(path, _)| Err(Fault::new(path, message)))
}
