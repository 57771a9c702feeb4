//! What the picker, the sidecar and the coordinator build llm-d's metrics from.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

const MAX_COMBINATIONS: usize = 1000;
const MAX_LABEL_CHARS: usize = 256;

pub type Labels = Vec<(&'static str, String)>;
/// A metric with a series for each set of labels.
pub type By<M> = Family<Labels, M, fn() -> M>;

pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

/// `labels`, and one more.
pub fn with_label(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, value.to_owned())]).collect()
}

/// Registers a family whose series `new` makes.
pub fn family<M>(registry: &mut Registry, name: &str, help: &str, new: fn() -> M) -> By<M>
where
    By<M>: Metric,
{
    let family = By::new_with_constructor(new);
    registry.register(name, help, family.clone());
    family
}

/// Bounds the series of labels whose values clients choose, such as the names of models.
#[derive(Debug, Default)]
pub struct LabelLimit(Mutex<HashSet<Vec<String>>>);

impl LabelLimit {
    /// The values, cut short. Past 1,000 combinations, each value of a new one is `other`.
    pub fn admit<const N: usize>(&self, values: [&str; N]) -> [String; N] {
        let mut values = values.map(|value| value.chars().take(MAX_LABEL_CHARS).collect::<String>());
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains(&values[..]) {
            if known.len() < MAX_COMBINATIONS {
                known.insert(values.to_vec());
            } else {
                values.fill("other".to_owned());
            }
        }
        values
    }
}

// A quantile is interpolated within its bucket, so an autoscaler's rule gives llm-d's answer only with llm-d's bounds.

const LATENCIES: [f64; 35] = [
    0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0, 15.0, 20.0, 30.0,
    45.0, 60.0, 120.0, 180.0, 240.0, 300.0, 360.0, 480.0, 600.0, 900.0, 1200.0, 1800.0, 2700.0, 3600.0,
];

/// A histogram with llm-d's buckets for latencies, as far as `most` seconds.
pub fn latencies_to(most: f64) -> Histogram {
    Histogram::new(LATENCIES.into_iter().filter(|&bound| bound <= most))
}

/// A histogram with llm-d's buckets for the latencies of whole requests.
pub fn latencies() -> Histogram {
    latencies_to(f64::INFINITY)
}

/// A histogram with llm-d's buckets for the bytes of request bodies.
pub fn request_sizes() -> Histogram {
    Histogram::new(exponential_buckets(64.0, 2.0, 25))
}

/// A histogram with llm-d's buckets for counts, as far as `most`. One of its bounds is 32,778, not 32,768.
pub fn counts_to(most: f64) -> Histogram {
    let powers = exponential_buckets(8.0, 2.0, 18).map(|bound| if bound == 32_768.0 { 32_778.0 } else { bound });
    Histogram::new([1.0].into_iter().chain(powers).filter(|&bound| bound <= most))
}

/// A histogram with llm-d's buckets for the tokens of prompts.
pub fn prompt_tokens() -> Histogram {
    counts_to(f64::INFINITY)
}

/// A histogram with llm-d's buckets for the steps of scheduling.
pub fn scheduling_times() -> Histogram {
    Histogram::new([0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1])
}
