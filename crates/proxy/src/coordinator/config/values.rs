//! How the values of settings are written.

use std::fmt::Display;
use std::str::FromStr;

use kvloom_config::Time;
use kvloom_disagg::Connector;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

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
        found.map(|(name, _)| name).serialize(serializer)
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

pub(super) fn seconds<const N: u64>() -> Time {
    Time::seconds(N)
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
