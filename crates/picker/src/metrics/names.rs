//! Registers metrics under llm-d's current names and its older ones.

use std::sync::atomic::AtomicU64;

use kvloom_api::series::{By, Labels, family};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

/// The older prefix of most metrics that are about neither requests nor the pool.
pub(super) const EXTENSION: &str = "inference_extension";

pub(super) type Level = Gauge<f64, AtomicU64>;

/// A metric whose older name has no fairness id and no priority.
pub(super) struct Twin<M>(pub By<M>, pub By<M>);

impl<M> Twin<M> {
    pub(super) fn record(&self, labels: &Labels, record: impl Fn(&M)) {
        record(&self.0.get_or_create(labels));
        let older = labels.iter().filter(|(name, _)| !["fairness_id", "priority"].contains(name));
        record(&self.1.get_or_create(&older.cloned().collect()));
    }
}

#[derive(Default)]
pub(super) struct Names {
    pub registry: Registry,
}

fn current(name: &str) -> String {
    format!("llm_d_epp_{name}")
}

impl Names {
    pub(super) fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.registry.register(current(name), help, metric.clone());
        metric
    }

    /// The same series appear after `older_prefix` too.
    pub(super) fn both<M: Metric + Clone>(&mut self, name: &str, older_prefix: &str, help: &str, metric: &M) {
        self.registry.register(current(name), help, metric.clone());
        self.registry.register(format!("{older_prefix}_{name}"), help, metric.clone());
    }

    pub(super) fn family<M>(&mut self, name: &str, help: &str, new: fn() -> M) -> By<M>
    where
        By<M>: Metric,
    {
        family(&mut self.registry, &current(name), help, new)
    }

    pub(super) fn family_of_both<M>(&mut self, name: &str, older_prefix: &str, help: &str, new: fn() -> M) -> By<M>
    where
        By<M>: Metric,
    {
        let family = By::new_with_constructor(new);
        self.both(name, older_prefix, help, &family);
        family
    }

    /// `older` is a whole name.
    pub(super) fn twin<M>(&mut self, name: &str, older: &str, help: &str, new: fn() -> M) -> Twin<M>
    where
        By<M>: Metric,
    {
        Twin(self.family(name, help, new), family(&mut self.registry, older, help, new))
    }
}
