//! What a picker knows of an endpoint beside the router's accounts.

use std::collections::BTreeMap;

use lru::LruCache;

use super::Subset;
use crate::{EndpointId, Role, Seconds, Tokens};

pub type Labels = BTreeMap<String, String>;

const ROLE_LABEL: &str = "llm-d.ai/role";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Encode,
    Prefill,
    Decode,
}

impl Stage {
    pub(super) const ALL: [Self; 3] = [Self::Encode, Self::Prefill, Self::Decode];

    /// Whether a pod with these labels takes this stage of a request.
    pub fn is_taken_by(self, labels: &Labels) -> bool {
        let Some(role) = labels.get(ROLE_LABEL) else { return self == Self::Decode };
        let roles: &[&str] = match self {
            Self::Encode => &["encode", "encode-prefill", "encode-prefill-decode"],
            Self::Prefill => &["prefill", "both", "prefill-decode", "encode-prefill", "encode-prefill-decode"],
            Self::Decode => &["decode", "both", "prefill-decode", "encode-prefill-decode"],
        };
        roles.contains(&role.as_str())
    }

    /// The one role that the default policy gives a pod: that of the last stage that it takes.
    pub fn role_of(labels: &Labels) -> Option<Role> {
        let roles = [(Self::Decode, Role::Decode), (Self::Prefill, Role::Prefill)];
        roles.into_iter().find(|(stage, _)| stage.is_taken_by(labels)).map(|(_, role)| role)
    }
}

/// What a worker's metrics say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    pub waiting: f64,
    pub running: f64,
    /// From 0 to 1.
    pub kv_usage: f64,
    pub running_adapters: Vec<String>,
    pub waiting_adapters: Vec<String>,
    pub max_adapters: usize,
}

#[derive(Debug)]
pub struct Pod {
    pub id: EndpointId,
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// `IP:PORT`.
    pub address: String,
    pub readings: Readings,
    pub read_at: Seconds,
    /// The figures that a config gave names to, such as `GPUUtilization`.
    pub attributes: BTreeMap<String, f64>,
    pub(super) labels: Labels,
    /// By [`Stage`].
    stages: [bool; 3],
    /// In flight.
    pub(super) tokens: Tokens,
    /// The number of the last request that it was given for want of a cache hit anywhere, or 0.
    pub(super) last_cold: u64,
    pub(super) media: LruCache<u64, ()>,
    /// Between two tokens of a reply.
    pub(super) token_time: Option<Seconds>,
}

impl Pod {
    pub(super) fn new(id: EndpointId, name: String, address: String, labels: Labels) -> Self {
        Self {
            id,
            name,
            address,
            readings: Readings::default(),
            read_at: Seconds::NEG_INFINITY,
            attributes: BTreeMap::new(),
            stages: Stage::ALL.map(|stage| stage.is_taken_by(&labels)),
            labels,
            tokens: 0,
            last_cold: 0,
            media: LruCache::unbounded(),
            token_time: None,
        }
    }

    pub(super) fn takes(&self, stage: Stage) -> bool {
        self.stages[stage as usize]
    }

    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// An IPv6 address keeps its brackets.
    pub(super) fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or(&self.address, |(host, _)| host)
    }

    pub(super) fn is_in(&self, subset: Option<&Subset>) -> bool {
        subset.is_none_or(|Subset(names)| {
            names.contains(&self.address) || names.contains(self.host().trim_matches(['[', ']']))
        })
    }
}
