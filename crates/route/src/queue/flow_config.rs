//! The settings and policies of flow control.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Seconds;

#[derive(Clone, Debug, Default)]
pub struct FlowControl {
    pub limits: Limits,
    pub bands: BTreeMap<i64, Band>,
    /// The band of a priority of 0 or more that is not in `bands`.
    pub default_band: Band,
    /// The band of a negative priority that is not in `bands`.
    pub default_negative_band: Band,
    /// How long a request may wait while the pool is empty, in place of its band's limit.
    pub empty_pool_ttl: Option<Seconds>,
    pub ceiling: Ceiling,
    /// Whether a sheddable request that is running is ended to make room for a more urgent one.
    pub evicts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub requests: u64,
    pub bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { requests: u64::MAX, bytes: u64::MAX }
    }
}

/// The settings of one priority.
#[derive(Clone, Copy, Debug)]
pub struct Band {
    pub limits: Limits,
    /// How long a request may wait. It is infinite if there is no limit.
    pub ttl: Seconds,
    pub fairness: Fairness,
    pub order: Order,
}

impl Default for Band {
    fn default() -> Self {
        let limits = Limits { requests: 5000, bytes: 1_000_000_000 };
        Self { limits, ttl: 60.0, fairness: Fairness::GlobalStrict, order: Order::Arrival }
    }
}

/// Which flow of a band goes next.
#[derive(Clone, Copy, Debug)]
pub enum Fairness {
    GlobalStrict,
    RoundRobin,
    ProgramAware(ProgramAware),
}

/// Which request of a flow goes next.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// First come, first served.
    Arrival,
    /// The request whose first token is due soonest goes first.
    Objective,
}

/// Prefers the flows that have lately been served least, and those that have waited longest.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ProgramAware {
    #[serde(rename = "strategy")]
    _strategy: Strategy,
    pub(super) las_weight_service: f64,
    pub(super) las_weight_head_wait: f64,
    pub(super) las_half_life_seconds: Seconds,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    Las,
}

impl Default for ProgramAware {
    fn default() -> Self {
        Self {
            _strategy: Strategy::Las,
            las_weight_service: 0.8,
            las_weight_head_wait: 0.2,
            las_half_life_seconds: 60.0,
        }
    }
}

/// The saturation at which a band stops.
#[derive(Clone, Copy, Debug)]
pub enum Ceiling {
    Static(f64),
    Holdback(Holdback),
    SoftReflective,
}

impl Default for Ceiling {
    fn default() -> Self {
        Self::Static(1.0)
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Holdback {
    min_ceiling: f64,
    max_ceiling: Option<f64>,
    #[serde(default)]
    domain: Domain,
    #[serde(rename = "shape")]
    _shape: Option<Shape>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Domain {
    #[default]
    Rank,
    Value,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Shape {
    Linear,
}

impl Ceiling {
    /// Whether the band of that `rank` among `priorities`, which descend, may dispatch in this cycle.
    pub(super) fn is_open(self, saturation: f64, priorities: &[i64], rank: usize, cycle: u64) -> bool {
        let depth = rank as f64 / (priorities.len() - 1).max(1) as f64;
        match self {
            Self::Static(ceiling) => saturation < ceiling,
            Self::Holdback(Holdback { min_ceiling, max_ceiling, domain, .. }) => {
                let below_top = |rank: usize| priorities[0] as f64 - priorities[rank] as f64;
                let depth = match domain {
                    Domain::Rank => depth,
                    Domain::Value => below_top(rank) / below_top(priorities.len() - 1).max(1.0),
                };
                let max_ceiling = max_ceiling.unwrap_or(1.0);
                saturation < max_ceiling - depth * (max_ceiling - min_ceiling)
            }
            Self::SoftReflective => {
                let period = (saturation / (1.0 - saturation)).round().max(1.0) as u64;
                saturation < 1.0 && (saturation < 1.0 - depth * saturation || cycle.is_multiple_of(period))
            }
        }
    }
}
