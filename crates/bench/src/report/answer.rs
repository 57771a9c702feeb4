//! What a report finds, in sentences.

use super::{Report, percent, time};
use crate::run::{Shape, Summary};

/// Below this many requests, a 99th percentile is little more than the slowest of them.
const FEW_REQUESTS: u64 = 100;

impl Report {
    /// The position of the best of several runs.
    pub(super) fn best(&self) -> Option<usize> {
        let runs = self.summaries.iter().enumerate().filter(|_| self.summaries.len() > 1);
        let rank = |run| if self.required_attainment.is_some() { plan_rank(run) } else { rank(run) };
        runs.min_by(|a, b| rank(a.1).partial_cmp(&rank(b.1)).unwrap_or(std::cmp::Ordering::Equal)).map(|run| run.0)
    }

    /// The sentence with which the report opens.
    pub(super) fn answer(&self) -> String {
        let Some(run) = self.summaries.get(self.best().unwrap_or(0)) else { return "Nothing was run.".to_owned() };
        let (name, outcome) = (&run.name, outcome(run));
        match (self.required_attainment.zip(run.shape), self.summaries.len()) {
            (Some((required, shape)), _) => {
                let (required, size) = ((100.0 * required) as f32, counted(shape.size() as u64, "worker"));
                format!("It takes {size} to keep {required}% of requests within the targets: \"{name}\" {outcome}.")
            }
            (None, 1) => format!("\"{name}\" {outcome}."),
            (None, runs) => format!("The best of {runs} runs is \"{name}\", which {outcome}."),
        }
    }

    /// What a reader needs in order to understand the table.
    pub(super) fn remarks(&self) -> Vec<String> {
        let shaped = || self.summaries.iter().filter_map(|run| Some((run, run.shape?)));
        let example = shaped().find(|(_, shape)| shape.prefill_workers > 0).or_else(|| shaped().next());
        let ranking = self.best().filter(|_| self.required_attainment.is_none()).map(|best| {
            let first = match self.summaries[best].steps_per_minute {
                Some(_) => "the most steps a minute",
                None => "the most requests within the targets",
            };
            format!("The best run has {first}. A tie goes to the smaller fleet, then to the sooner first token.")
        });
        let fewest = self.summaries.iter().map(|run| run.requests).min().filter(|&fewest| fewest < FEW_REQUESTS);
        let few = fewest.map(|count| format!("With only {}, the percentiles are rough.", counted(count, "request")));
        example.map(|(run, shape)| explain_name(run, shape)).into_iter().chain(ranking).chain(few).collect()
    }
}

/// Lower is better. Shares are compared as they are printed. Among runs that achieve nothing, size does not count.
fn rank(run: &Summary) -> [f64; 3] {
    let score = run.steps_per_minute.map_or(1000.0 * run.attainment, |steps| 10.0 * steps).round();
    let size = run.workers_max.and(run.worker_hours).or(run.shape.map(|shape| shape.size() as f64));
    [-score, size.filter(|_| score > 0.0).unwrap_or(0.0), run.ttft_mean_s.unwrap_or(f64::INFINITY)]
}

/// Every run of a plan meets the goal, so size comes first.
fn plan_rank(run: &Summary) -> [f64; 3] {
    let [score, size, first_token] = rank(run);
    [size, score, first_token]
}

fn outcome(run: &Summary) -> String {
    let steps = run.steps_per_minute.map(|steps| format!("finished {steps:.1} steps a minute and "));
    let figures = [
        run.ttft_p50_s.map(|median| format!("a median time to first token of {}", time(median))),
        run.hit_rate.map(|rate| format!("a hit rate of {}", percent(rate))),
    ];
    let figures = Vec::from_iter(figures.into_iter().flatten()).join(" and ");
    let (within, requests) = (percent(run.attainment), counted(run.requests, "request"));
    let with = if figures.is_empty() { "" } else { ", with " };
    format!("{}kept {within} of {requests} within the targets{with}{figures}", steps.unwrap_or_default())
}

fn explain_name(run: &Summary, Shape { policy, workers, prefill_workers }: Shape) -> String {
    let fleet = match (run.workers_max, prefill_workers) {
        (Some(_), _) => "a fleet that is autoscaled by the signal after \"by\"".to_owned(),
        (None, 0) => counted(workers as u64, "worker"),
        (None, _) => format!(
            "{} (P) to compute long prompts and {} (D) to generate the replies",
            counted(prefill_workers as u64, "prefill worker"),
            counted(workers as u64, "decode worker"),
        ),
    };
    format!("\"{}\" is the routing policy {policy}, with {fleet}.", run.name)
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
