//! What became of a workload's requests, and the figures that sum that up.

use std::collections::BTreeMap;
use std::ops::Range;

use kvloom_route::{Seconds, Tokens};
use serde::Serialize;

/// Beyond so many, different errors are counted together.
const MAX_CAUSES: usize = 16;

/// One request that was answered in full.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Served {
    /// When it was due to be sent. The others are moments too.
    pub due: Seconds,
    pub first_token: Seconds,
    pub last_token: Seconds,
    pub prompt: Tokens,
    /// `None` if the server does not say.
    pub cached: Option<Tokens>,
    pub output: Tokens,
}

impl Served {
    pub(crate) fn ttft(&self) -> Seconds {
        self.first_token - self.due
    }

    /// `None` for a reply of one token.
    pub(crate) fn tpot(&self) -> Option<Seconds> {
        (self.output > 1).then(|| (self.last_token - self.first_token) / (self.output - 1) as f64)
    }
}

/// A request is good if it is within both.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Targets {
    pub ttft_target_s: Seconds,
    pub tpot_target_s: Seconds,
}

/// The shape of a simulated fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    pub policy: &'static str,
    pub workers: usize,
    pub prefill_workers: usize,
}

impl Shape {
    pub fn size(self) -> usize {
        self.workers + self.prefill_workers
    }
}

/// How an autoscaled fleet's size changed. A worker counts from when it is asked for until it has drained.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Scaled {
    /// Each new size, with its time.
    pub sizes: Vec<(Seconds, usize)>,
    /// The time that was measured, and the integrals over it of the size and of what the signal asked for.
    seconds: Seconds,
    worker_seconds: Seconds,
    needed_seconds: Seconds,
}

impl Scaled {
    /// The fleet has so many `workers` from `now` on, for a `measured` time.
    pub(crate) fn note(&mut self, now: Seconds, workers: usize, needed: f64, measured: Option<Seconds>) {
        if self.sizes.last().is_none_or(|&(_, last)| last != workers) {
            self.sizes.push((now, workers));
        }
        let time = measured.unwrap_or(0.0);
        self.seconds += time;
        self.worker_seconds += time * workers as f64;
        self.needed_seconds += time * needed;
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Run {
    pub(crate) name: String,
    pub(crate) shape: Option<Shape>,
    pub(crate) scaled: Option<Scaled>,
    pub(crate) served: Vec<Served>,
    /// How many failed of each cause.
    pub(crate) failures: BTreeMap<String, u64>,
    /// How many each worker answered, as far as is known.
    pub(crate) by_worker: Vec<(String, u64)>,
    /// From the first send to the last end, or the time for which agents were measured.
    pub(crate) duration: Seconds,
    /// How long each request had waited that had no token when agents were stopped.
    pub(crate) waiting: Vec<Seconds>,
    /// How many agents finished no step. `None` for any other workload.
    pub(crate) agents_unserved: Option<usize>,
    /// The tokens that simulated workers pulled from each other, and loaded from their slower tiers.
    pub(crate) pulled_tokens: Tokens,
    pub(crate) loaded_tokens: Tokens,
}

/// A figure that no request has a value for is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub name: String,
    #[serde(flatten)]
    pub shape: Option<Shape>,
    pub requests: u64,
    pub errors: u64,
    pub error_causes: BTreeMap<String, u64>,
    pub duration_s: Seconds,
    /// What a simulated fleet costs over `duration_s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker_hours: Option<f64>,
    /// The most workers that an autoscaled fleet had, and the mean of what its signal asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers_max: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workers_needed_mean: Option<f64>,
    pub prompt_tokens: Tokens,
    pub output_tokens: Tokens,
    pub hit_rate: Option<f64>,
    /// The cached tokens that simulated workers pulled from each other, and loaded from their slower tiers, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pulled_tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loaded_tokens: Option<Tokens>,
    pub ttft_mean_s: Option<Seconds>,
    pub ttft_p50_s: Option<Seconds>,
    pub ttft_p90_s: Option<Seconds>,
    pub ttft_p99_s: Option<Seconds>,
    pub ttft_max_s: Option<Seconds>,
    pub tpot_mean_s: Option<Seconds>,
    pub tpot_p50_s: Option<Seconds>,
    pub tpot_p90_s: Option<Seconds>,
    pub tpot_p99_s: Option<Seconds>,
    pub latency_mean_s: Option<Seconds>,
    pub requests_per_s: f64,
    pub output_tokens_per_s: f64,
    pub goodput_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps_per_minute: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agents_unserved: Option<usize>,
    /// The share of all requests, the failed ones too, that were good. One that is still waiting counts once it
    /// is past the target.
    pub attainment: f64,
    /// How many requests each worker answered, as far as is known.
    pub requests_by_worker: BTreeMap<String, u64>,
}

impl Run {
    pub(crate) fn fail(&mut self, cause: &str) {
        let is_listed = self.failures.len() < MAX_CAUSES || self.failures.contains_key(cause);
        *self.failures.entry(if is_listed { cause } else { "other causes" }.to_owned()).or_default() += 1;
    }

    /// Ends a run of agents. `waiting_since` has the time at which each request was due that has no token yet.
    pub(crate) fn stop(
        &mut self,
        window: &Range<Seconds>,
        waiting_since: impl Iterator<Item = Seconds>,
        unserved: usize,
    ) {
        self.waiting = waiting_since.map(|due| window.end - due).collect();
        (self.duration, self.agents_unserved) = (window.end - window.start, Some(unserved));
    }

    pub fn summary(&self, targets: Targets) -> Summary {
        let served = || self.served.iter();
        let waits = || served().map(Served::ttft).chain(self.waiting.iter().copied());
        let overdue = self.waiting.iter().filter(|&&wait| wait > targets.ttft_target_s).count();
        let (ttft, tpot) = (Times::of(waits()), Times::of(served().filter_map(Served::tpot)));
        let is_good = |one: &&Served| {
            one.ttft() <= targets.ttft_target_s && one.tpot().is_none_or(|tpot| tpot <= targets.tpot_target_s)
        };
        let (errors, good) = (self.failures.values().sum(), served().filter(is_good).count() as f64);
        let (requests, output_tokens) = (self.served.len() as u64 + errors, total(served().map(|one| one.output)));
        let rate = |count: f64| if count > 0.0 { count / self.duration } else { 0.0 };
        let (scaled, fixed) = (self.scaled.as_ref(), self.shape.map(|shape| shape.size() as f64 * self.duration));
        Summary {
            name: self.name.clone(),
            shape: self.shape,
            requests,
            errors,
            error_causes: self.failures.clone(),
            duration_s: self.duration,
            worker_hours: scaled.map(|scaled| scaled.worker_seconds).or(fixed).map(|seconds| seconds / 3600.0),
            workers_max: scaled.and_then(|scaled| scaled.sizes.iter().map(|&(_, size)| size).max()),
            workers_needed_mean: scaled.map(|scaled| scaled.needed_seconds / scaled.seconds.max(1.0)),
            prompt_tokens: total(served().map(|one| one.prompt)),
            output_tokens,
            hit_rate: hit_rate(served()),
            pulled_tokens: Some(self.pulled_tokens).filter(|&tokens| tokens > 0),
            loaded_tokens: Some(self.loaded_tokens).filter(|&tokens| tokens > 0),
            ttft_mean_s: mean(waits()),
            ttft_p50_s: ttft.quantile(0.5),
            ttft_p90_s: ttft.quantile(0.9),
            ttft_p99_s: ttft.quantile(0.99),
            ttft_max_s: ttft.quantile(1.0),
            tpot_mean_s: mean(served().filter_map(Served::tpot)),
            tpot_p50_s: tpot.quantile(0.5),
            tpot_p90_s: tpot.quantile(0.9),
            tpot_p99_s: tpot.quantile(0.99),
            latency_mean_s: mean(served().map(|one| one.last_token - one.due)),
            requests_per_s: rate(self.served.len() as f64),
            output_tokens_per_s: rate(output_tokens as f64),
            goodput_per_s: rate(good),
            steps_per_minute: self.agents_unserved.map(|_| 60.0 * rate(self.served.len() as f64)),
            agents_unserved: self.agents_unserved,
            attainment: good / (requests + overdue as u64).max(1) as f64,
            requests_by_worker: self.by_worker.iter().cloned().collect(),
        }
    }
}

/// Some servers report cached tokens only where there are any, so a silent reply counts as a miss if another speaks.
pub(crate) fn hit_rate<'a>(served: impl Iterator<Item = &'a Served> + Clone) -> Option<f64> {
    let cached = served.clone().filter_map(|one| one.cached).reduce(Tokens::saturating_add)?;
    Some(cached as f64 / total(served.map(|one| one.prompt)).max(1) as f64)
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

fn total(counts: impl Iterator<Item = Tokens>) -> Tokens {
    counts.fold(0, Tokens::saturating_add)
}

/// Invariant: in order.
pub(crate) struct Times(Vec<Seconds>);

impl Times {
    pub(crate) fn of(times: impl IntoIterator<Item = Seconds>) -> Self {
        let mut times = Vec::from_iter(times);
        times.sort_unstable_by(Seconds::total_cmp);
        Self(times)
    }

    /// Between the two nearest ranks.
    pub(crate) fn quantile(&self, share: f64) -> Option<Seconds> {
        let rank = self.0.len().checked_sub(1)? as f64 * share;
        let (below, above) = (self.0[rank as usize], self.0[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }
}
