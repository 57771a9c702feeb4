//! The smallest fleet that meets the targets, and its best split between prefill and decode.

use anyhow::ensure;
use serde::Serialize;

use crate::run::{Run, Shape, Targets};
use crate::simulation::Fleet;
use crate::workload::Workload;

/// A fleet is tried with each multiple of one in so many as its prefill workers.
const SHARES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub targets: Targets,
    /// The share of requests that must be within them.
    pub attainment: f64,
    pub max_workers: usize,
}

/// The best split of one size of fleet.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Attempt {
    #[serde(flatten)]
    pub shape: Shape,
    pub attainment: f64,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// For each fleet that was given, the smallest that meets the goal unsplit, and split. The smallest is first.
    pub runs: Vec<Run>,
    pub attempts: Vec<Attempt>,
}

impl Goal {
    /// The fleets' own sizes are ignored. It is an error if none meets the goal.
    pub fn plan(&self, fleets: &[Fleet], workload: &Workload, seed: u64) -> anyhow::Result<Plan> {
        let mut plan = Plan::default();
        for (fleet, is_split) in fleets.iter().flat_map(|fleet| [(fleet, false), (fleet, true)]) {
            let try_size = |size| {
                let trial = |prefill_workers| {
                    let run =
                        Fleet { workers: size - prefill_workers, prefill_workers, ..*fleet }.simulate(workload, seed);
                    let summary = run.summary(self.targets);
                    (summary.attainment, -summary.ttft_mean_s.unwrap_or(f64::INFINITY), run)
                };
                let trials = splits(size, is_split).into_iter().map(trial);
                let (attainment, _, run) = trials.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
                plan.attempts.extend(run.shape.map(|shape| Attempt { shape, attainment }));
                (attainment >= self.attainment).then_some(run)
            };
            let found = smallest(self.max_workers, try_size);
            plan.runs.extend(found);
        }
        plan.runs.sort_by_key(|run| run.shape.map(Shape::size));
        plan.attempts.sort_by_key(|attempt| attempt.shape.size());
        let best = 100.0 * plan.attempts.iter().map(|attempt| attempt.attainment).fold(0.0, f64::max);
        ensure!(
            !plan.runs.is_empty(),
            "no fleet of up to {} workers meets the targets; the best kept {best:.1}% of requests within them",
            self.max_workers
        );
        Ok(plan)
    }
}

/// The numbers of prefill workers to try.
fn splits(size: usize, is_split: bool) -> Vec<usize> {
    if !is_split {
        return vec![0];
    }
    let shares = (1..SHARES).map(|share| (size * share + SHARES / 2) / SHARES);
    let mut counts: Vec<_> = shares.filter(|count| (1..size).contains(count)).collect();
    counts.dedup();
    counts
}

/// By doubling, then halving the gap. A larger size is taken to do no worse.
fn smallest<T>(most: usize, mut try_size: impl FnMut(usize) -> Option<T>) -> Option<T> {
    let (mut failed, mut passed) = (0, 1);
    let mut best = loop {
        match try_size(passed) {
            Some(found) => break found,
            None if passed >= most => return None,
            None => (failed, passed) = (passed, most.min(2 * passed)),
        }
    };
    while passed - failed > 1 {
        let size = failed.midpoint(passed);
        match try_size(size) {
            Some(found) => (best, passed) = (found, size),
            None => failed = size,
        }
    }
    Some(best)
}
