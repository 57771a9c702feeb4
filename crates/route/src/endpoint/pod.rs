//! What discovery and a worker's metrics say of an endpoint. llm-d's plugins read it.

use std::collections::BTreeMap;

use lru::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::scheduler::replicas::EndpointKey;
use crate::{Labels, Role, Seconds, Subset, Tokens};

/// How much of a pod's time between tokens one reply replaces.
const TOKEN_TIME_WEIGHT: f64 = 0.2;

/// What a worker's metrics say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    pub waiting: f64,
    pub running: f64,
    /// The used share of its KV cache, from 0 to 1.
    pub kv_usage: f64,
    pub running_adapters: Vec<String>,
    pub waiting_adapters: Vec<String>,
    pub max_adapters: usize,
}

#[derive(Debug)]
pub struct Pod {
    /// `NAMESPACE/NAME`, or the URL of a worker that was given by hand.
    pub name: String,
    /// `IP:PORT`.
    pub address: String,
    pub readings: Readings,
    /// When `readings` were last scraped.
    pub read_at: Seconds,
    /// The figures that a config gave names to, such as `GPUUtilization`.
    pub attributes: BTreeMap<String, f64>,
    pub(crate) labels: Labels,
    /// Whether it takes each [`Role`].
    stages: [bool; 3],
    /// The tokens of its requests in flight.
    pub(crate) tokens: Tokens,
    /// The number of the last request that it was given for want of a cache hit anywhere, or 0.
    pub(crate) last_cold: u64,
    /// The hashes of the images and sounds that it was last sent.
    pub(crate) media: LruCache<u64, ()>,
    /// The mean time between two tokens of its replies.
    pub(crate) token_time: Option<Seconds>,
}

impl Pod {
    pub fn new(name: String, address: String, labels: Labels) -> Self {
        Self {
            name,
            address,
            readings: Readings::default(),
            read_at: Seconds::NEG_INFINITY,
            attributes: BTreeMap::new(),
            stages: Role::ALL.map(|stage| stage.is_taken_by(&labels)),
            labels,
            tokens: 0,
            last_cold: 0,
            media: LruCache::unbounded(),
            token_time: None,
        }
    }

    pub(crate) fn key(&self) -> EndpointKey {
        xxh3_64_with_seed(self.address.as_bytes(), xxh3_64(self.name.as_bytes()))
    }

    pub(crate) fn takes(&self, stage: Role) -> bool {
        self.stages[stage as usize]
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub(crate) fn time_tokens(&mut self, each: Seconds) {
        self.token_time = Some(self.token_time.map_or(each, |known| known + TOKEN_TIME_WEIGHT * (each - known)));
    }

    pub(crate) fn remember_media(&mut self, items: &[u64], capacity: usize) {
        for &item in items {
            self.media.put(item, ());
            if self.media.len() > capacity {
                self.media.pop_lru();
            }
        }
    }

    /// The address without its port. An IPv6 address keeps its brackets.
    fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or(&self.address, |(host, _)| host)
    }

    pub(crate) fn is_in(&self, subset: Option<&Subset>) -> bool {
        subset.is_none_or(|Subset(names)| {
            names.contains(&self.address) || names.contains(self.host().trim_matches(['[', ']']))
        })
    }
}
