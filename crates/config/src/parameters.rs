//! One plugin's `parameters`. Its builder takes out references and loose values, and reads the rest as a struct.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Fault;
use crate::fault::read_value;

/// The numbers that are shares or chances, those that are divided by, and the only ones that may be negative.
const FRACTIONS: [&str; 8] = [
    "affinityThreshold",
    "epsilonExploreNeg",
    "explorationProbability",
    "kvCacheUtilThreshold",
    "matchLengthWeight",
    "maxBusyScore",
    "maxCeiling",
    "minCeiling",
];
const POSITIVE: [&str; 3] = ["kvCacheUtilThreshold", "peakPrefillThroughput", "queueDepthThreshold"];
const SIGNED: [&str; 6] = ["max", "maxBatchSize", "maxPerReplica", "min", "replaySocketPort", "value"];

/// What a parameter that names a plugin wants it to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    PrefixProducer,
    LoadProducer,
    LatencyProducer,
    MediaProducer,
    TopologyProducer,
    Extractor,
    Decider,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PrefixProducer => "a prefix cache producer",
            Self::LoadProducer => "an inflight-load-producer",
            Self::LatencyProducer => "a predicted-latency-producer",
            Self::MediaProducer => "an mm-embeddings-cache-producer",
            Self::TopologyProducer => "a topology-extractor",
            Self::Extractor => "an extractor",
            Self::Decider => "a decider",
        })
    }
}

/// A parameter that names another plugin.
#[derive(Clone)]
pub(crate) struct Link {
    pub path: String,
    pub name: String,
    pub kind: Kind,
}

pub(crate) struct Parameters {
    path: String,
    values: Value,
    pub links: Vec<Link>,
    /// The places of the parameters that have no effect here.
    pub unused: Vec<String>,
}

impl Parameters {
    pub(crate) fn new(path: String, values: Map<String, Value>) -> Self {
        Self { path, values: values.into(), links: Vec::new(), unused: Vec::new() }
    }

    /// `key` may go through several levels, between dots.
    pub(crate) fn place(&self, key: &str) -> String {
        format!("{}.{key}", self.path)
    }

    pub(crate) fn fault(&self, key: &str, message: impl fmt::Display) -> Fault {
        Fault::new(self.place(key), message)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.values.get(key).is_some()
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Fault> {
        self.remove(key).map(|value| read_value(&self.place(key), value)).transpose()
    }

    /// To llm-d, zero and the empty string say nothing.
    pub(crate) fn given<T: DeserializeOwned + Default + PartialEq>(&mut self, key: &str) -> Result<Option<T>, Fault> {
        Ok(self.take(key)?.filter(|value| *value != T::default()))
    }

    /// A reference, which is checked once all plugins are built.
    pub(crate) fn link(&mut self, key: &str, kind: Kind) -> Result<Option<Link>, Fault> {
        let link = self.given(key)?.map(|name| Link { path: self.place(key), name, kind });
        self.links.extend(link.clone());
        Ok(link)
    }

    /// The references to the producers of some kinds of data.
    pub(crate) fn consumes(&mut self, kinds: &[Kind]) -> Result<&mut Self, Fault> {
        for &kind in kinds {
            let key = match kind {
                Kind::PrefixProducer => "prefixMatchInfoProducerName",
                Kind::LoadProducer => "inFlightLoadProducerName",
                Kind::LatencyProducer => "latencyPredictionInfoProducerName",
                Kind::MediaProducer => "producerName",
                Kind::TopologyProducer => "topologyProducerName",
                _ => "producer",
            };
            self.link(key, kind)?;
        }
        Ok(self)
    }

    /// `keys` are between spaces.
    pub(crate) fn ignore(&mut self, keys: &str) -> &mut Self {
        for key in keys.split_whitespace() {
            if self.remove(key).is_some() {
                self.unused.push(self.place(key));
            }
        }
        self
    }

    pub(crate) fn refuse(&mut self, key: &str, why: &str) -> Result<&mut Self, Fault> {
        if self.remove(key).is_some() { Err(self.fault(key, why)) } else { Ok(self) }
    }

    /// All that has not been taken.
    pub(crate) fn rest<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        check_numbers(&self.path, "", &self.values)?;
        read_value(&self.path, std::mem::replace(&mut self.values, Map::new().into()))
    }

    /// Fails if anything has not been taken, and otherwise gives back `built`.
    pub(crate) fn done<T>(&mut self, built: T) -> Result<T, Fault> {
        let (mut keys, mut values) = (Vec::new(), &self.values);
        while let Some((key, inner)) = values.as_object().and_then(|values| values.iter().next()) {
            keys.push(key.as_str());
            values = inner;
        }
        let key = keys.join(".");
        if key.is_empty() { Ok(built) } else { Err(self.fault(&key, format!("unknown field `{key}`"))) }
    }

    /// For a plugin that takes no parameters. llm-d does not look at them.
    pub(crate) fn none<T>(&mut self, built: T) -> Result<T, Fault> {
        let keys = self.values.as_object().into_iter().flat_map(Map::keys);
        self.unused.extend(keys.map(|key| format!("{}.{key}", self.path)));
        Ok(built)
    }

    /// A group that this leaves empty goes too.
    fn remove(&mut self, key: &str) -> Option<Value> {
        fn remove(value: &mut Value, key: &str) -> Option<Value> {
            let fields = value.as_object_mut()?;
            let Some((group, rest)) = key.split_once('.') else { return fields.shift_remove(key) };
            let removed = remove(fields.get_mut(group)?, rest);
            if fields[group].as_object().is_some_and(Map::is_empty) {
                fields.shift_remove(group);
            }
            removed
        }
        remove(&mut self.values, key)
    }
}

fn check_numbers(path: &str, key: &str, value: &Value) -> Result<(), Fault> {
    if let Some(fields) = value.as_object() {
        return fields.iter().try_for_each(|(key, value)| check_numbers(&format!("{path}.{key}"), key, value));
    }
    let wanted = match value.as_f64() {
        Some(number) if FRACTIONS.contains(&key) && !(0.0..=1.0).contains(&number) => "from 0 to 1",
        Some(..=0.0) if POSITIVE.contains(&key) => "above 0",
        Some(..0.0) if !SIGNED.contains(&key) => "0 or more",
        _ => return Ok(()),
    };
    Err(Fault::new(path, format!("it must be {wanted}, not {value}")))
}
