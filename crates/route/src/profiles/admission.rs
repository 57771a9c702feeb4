//! How full the pool is, and which sheddable requests are let in.

use std::num::NonZeroU64;

use serde::Deserialize;

use super::cycle::{Cycle, Facts};
use super::latency::meets_objectives;
use crate::{Pod, Readings, Seconds};

/// Below this use of its KV cache, a worker is taken to have room whatever the forecast.
const COLD_KV_USAGE: f64 = 0.02;

#[derive(Clone, Copy, Debug)]
pub enum Detector {
    Utilization(Utilization),
    Concurrency(Concurrency),
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Utilization {
    queue_depth_threshold: f64,
    kv_cache_util_threshold: f64,
    headroom: f64,
    /// Older readings count as full.
    #[serde(skip)]
    pub stale_after: Seconds,
}

impl Default for Utilization {
    fn default() -> Self {
        Self { queue_depth_threshold: 5.0, kv_cache_util_threshold: 0.8, headroom: 0.0, stale_after: 0.2 }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Concurrency {
    concurrency_mode: Mode,
    max_concurrency: Option<NonZeroU64>,
    max_token_concurrency: Option<NonZeroU64>,
    headroom: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Requests,
    Tokens,
    Hybrid,
}

impl Default for Concurrency {
    fn default() -> Self {
        Self { concurrency_mode: Mode::Requests, max_concurrency: None, max_token_concurrency: None, headroom: 0.0 }
    }
}

fn fullness(readings: &Readings, queue: f64, kv_usage: f64) -> f64 {
    (readings.waiting / queue).max(readings.kv_usage / kv_usage)
}

impl Detector {
    /// The mean over pods and their requests in flight, where 1 is full. `None` if there are no pods.
    pub(crate) fn saturation<'a>(&self, now: Seconds, pods: impl Iterator<Item = (&'a Pod, u64)>) -> Option<f64> {
        let loads = pods.map(|(pod, requests)| self.load(now, pod, requests).unwrap_or(1.0));
        let (sum, count) = loads.fold((0.0, 0_u32), |(sum, count), load| (sum + load, count + 1));
        (count > 0).then(|| sum / f64::from(count))
    }

    pub(crate) fn has_headroom(&self, now: Seconds, pod: &Pod, requests: u64) -> bool {
        let (Self::Utilization(Utilization { headroom, .. }) | Self::Concurrency(Concurrency { headroom, .. })) = self;
        self.load(now, pod, requests).is_some_and(|load| load < 1.0 + headroom)
    }

    /// `None` if it is unknown.
    fn load(&self, now: Seconds, pod: &Pod, requests: u64) -> Option<f64> {
        match self {
            Self::Utilization(limits) => (now - pod.read_at <= limits.stale_after)
                .then(|| fullness(&pod.readings, limits.queue_depth_threshold, limits.kv_cache_util_threshold)),
            Self::Concurrency(limits) => {
                let requests = requests as f64 / limits.max_concurrency.map_or(100, NonZeroU64::get) as f64;
                let tokens = pod.tokens as f64 / limits.max_token_concurrency.map_or(1_000_000, NonZeroU64::get) as f64;
                Some(match limits.concurrency_mode {
                    Mode::Requests => requests,
                    Mode::Tokens => tokens,
                    Mode::Hybrid => requests.max(tokens),
                })
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Admitter {
    Probabilistic(Probabilistic),
    LatencySlo,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Probabilistic {
    queue_depth_threshold: f64,
    kv_cache_util_threshold: f64,
    power: f64,
    k: f64,
}

impl Default for Probabilistic {
    fn default() -> Self {
        Self { queue_depth_threshold: 5.0, kv_cache_util_threshold: 0.8, power: 5.0, k: 300.0 }
    }
}

impl Admitter {
    pub(crate) fn admits(self, cycle: &mut Cycle) -> bool {
        let request = cycle.request;
        match self {
            _ if !request.sheddable => true,
            Self::Probabilistic(Probabilistic { queue_depth_threshold, kv_cache_util_threshold, power, k }) => {
                let load = |one: &Facts| fullness(&one.pod.readings, queue_depth_threshold, kv_cache_util_threshold);
                let saturation = cycle.pool.iter().map(load).sum::<f64>() / cycle.pool.len() as f64;
                cycle.rng.f64() >= k * saturation.powf(power)
            }
            Self::LatencySlo => {
                let has_room = |one: &Facts| one.requests == 0 || one.pod.readings.kv_usage < COLD_KV_USAGE;
                request.first_token_target.or(request.token_target).is_none()
                    || cycle.pool.iter().any(|one| one.forecast.is_none() || meets_objectives(one) || has_room(one))
            }
        }
    }
}
