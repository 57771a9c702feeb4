//! How the values of settings are written.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use kvloom_disagg::Connector;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A time limit, written as `30s` or `1m30s`. Zero is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(Duration);

impl Timeout {
    pub(super) const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn get(self) -> Option<Duration> {
        Some(self.0).filter(|duration| !duration.is_zero())
    }

    /// The limit, or `Duration::MAX` if there is none.
    pub fn duration(self) -> Duration {
        self.get().unwrap_or(Duration::MAX)
    }

    /// Runs `work` within the limit. `None` if the time ran out.
    pub(crate) async fn limit<T>(self, work: impl Future<Output = T>) -> Option<T> {
        tokio::time::timeout(self.duration(), work).await.ok()
    }
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let duration = if value == 0 {
            Some(Duration::ZERO)
        } else {
            value.as_str().and_then(|text| humantime::parse_duration(text).ok())
        };
        duration.map(Self).ok_or_else(|| D::Error::custom(format!("{value} is not a duration such as 30s or 1m30s")))
    }
}

impl Serialize for Timeout {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

/// A value that is written as a flag would take it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(transparent, bound = "T: FromStr<Err: Display> + Display")]
pub struct Spelled<T>(#[serde(with = "text")] pub T);

/// A KV connector that a coordinator can speak, written by the name that llm-d's coordinator has for it.
#[derive(Clone, Copy, Debug)]
pub struct KvConnector(pub Connector);

impl KvConnector {
    const NAMES: [&str; 3] = ["kv-nixl", "kv-shared-storage", "kv-sglang"];
    const CONNECTORS: [Connector; 3] = [Connector::NixlV2, Connector::SharedStorage, Connector::Sglang];
}

impl<'de> Deserialize<'de> for KvConnector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let found = Self::NAMES.into_iter().zip(Self::CONNECTORS).find(|&(known, _)| known == name);
        found.map(|(_, connector)| Self(connector)).ok_or_else(|| D::Error::unknown_variant(&name, &Self::NAMES))
    }
}

impl Serialize for KvConnector {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let found = Self::NAMES.into_iter().zip(Self::CONNECTORS).find(|&(_, known)| known == self.0);
        serializer.serialize_str(found.map_or(self.0.name(), |(name, _)| name))
    }
}

pub(super) mod text {
    use super::{Deserialize, Deserializer, Display, Error, FromStr, Serializer};

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
        String::deserialize(from)?.trim().parse().map_err(D::Error::custom)
    }

    pub(crate) fn serialize<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(value)
    }
}

pub(super) fn seconds<const N: u64>() -> Timeout {
    Timeout::seconds(N)
}

pub(super) fn number<const N: usize>() -> usize {
    N
}

/// Turns a limit of 0, which means none, into the largest number.
pub(crate) fn unless_zero(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

pub(crate) fn mebibytes(limit: usize) -> usize {
    unless_zero(limit).saturating_mul(1 << 20)
}
