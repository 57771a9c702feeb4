//! The workers' metrics, under vLLM's names so that its dashboards and routers read them.

mod page;
mod pooling;
mod series;
mod timeline;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use kvloom_engine::{Encoder, Engine};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub(crate) use self::pooling::PoolingMetrics;
use self::series::{Histograms, ImageMetrics, KvMetrics};
pub(crate) use self::series::{Outcome, WorkerMetrics};
pub(crate) use self::timeline::Timeline;
use crate::WorkerOptions;

/// One page for all the workers of a process. Clones share it.
#[derive(Clone, Default)]
pub struct Metrics {
    workers: Arc<Mutex<Vec<Arc<WorkerMetrics>>>>,
    poolers: Arc<Mutex<pooling::Poolers>>,
}

impl Metrics {
    /// A registry with these metrics in it, to which others can be added.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self.clone()));
        registry
    }

    pub(crate) fn add_pooler(&self, model_name: &str) -> Arc<PoolingMetrics> {
        self.poolers.lock().unwrap_or_else(PoisonError::into_inner).add(model_name)
    }

    pub(crate) fn add_worker(
        &self,
        engine: Engine,
        encoder: Option<Encoder>,
        options: &WorkerOptions,
        index: usize,
    ) -> Arc<WorkerMetrics> {
        let worker = Arc::new(WorkerMetrics {
            labels: [("engine", index.to_string()), ("model_name", options.model_name().into())],
            histograms: Histograms::new(engine.info().max_model_len),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            repaired_tokens: Counter::default(),
            outcomes: Default::default(),
            kv: KvMetrics::default(),
            serves_pulls: options.channel.is_some(),
            disk_tokens: options.disk_tokens(engine.info()),
            pinned_tokens: Gauge::default(),
            images: ImageMetrics { encoder, ..ImageMetrics::default() },
            engine,
        });
        self.workers.lock().unwrap_or_else(PoisonError::into_inner).push(worker.clone());
        worker
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        self.poolers.lock().unwrap_or_else(PoisonError::into_inner).encode(&mut encoder)?;
        let workers = self.workers.lock().unwrap_or_else(PoisonError::into_inner).clone();
        page::encode(encoder, &workers)
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Metrics").finish_non_exhaustive()
    }
}
