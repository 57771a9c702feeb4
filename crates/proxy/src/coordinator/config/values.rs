//! How the values of settings are written.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Written as `30s` or `1m30s`. Zero is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(Duration);

impl Timeout {
    pub(super) const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn get(self) -> Option<Duration> {
        Some(self.0).filter(|duration| !duration.is_zero())
    }

    /// No limit is `Duration::MAX`.
    pub fn duration(self) -> Duration {
        self.get().unwrap_or(Duration::MAX)
    }

    /// `None` if the time ran out.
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

/// A limit of 0 is none.
pub(crate) fn unless_zero(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

pub(crate) fn mebibytes(limit: usize) -> usize {
    unless_zero(limit).saturating_mul(1 << 20)
}
