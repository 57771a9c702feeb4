//! The worker of an embedding or reranking model.

mod inputs;
mod routes;

use std::sync::Arc;

use kvloom_api::{BodyBudget, Pooling, Task};
use kvloom_engine::{Pooler, PoolingConfig};
use kvloom_prompt::EncoderTokenizer;

use crate::metrics::PoolingMetrics;
use crate::{Metrics, Worker};

/// How many of the best documents are warmed if a request lists them all.
const WARMED_DOCUMENTS: usize = 5;

pub struct PoolingWorker {
    pub pooler: Pooler,
    pub config: PoolingConfig,
    pub tokenizer: EncoderTokenizer,
    /// The names that a request's `model` may take. The first appears in replies and metrics.
    pub model_names: Vec<String>,
    pub max_body_bytes: usize,
    pub body_budget: BodyBudget,
    /// The workers that compute, in idle time, the documents that this one embeds or ranks highly.
    pub warms: Vec<Worker>,
}

struct State {
    worker: PoolingWorker,
    page: Metrics,
    metrics: Arc<PoolingMetrics>,
    started: u64,
}

impl PoolingWorker {
    pub fn task(&self) -> Task {
        if self.config.reranks() { Task::Rerank } else { Task::Embed }
    }

    /// Its routes. Its series are added to `metrics`.
    pub fn into_router(self, metrics: &Metrics) -> axum::Router {
        let own = metrics.add_pooler(&self.model_names[0]);
        routes::router(Arc::new(State {
            worker: self,
            page: metrics.clone(),
            metrics: own,
            started: crate::unix_time(),
        }))
    }

    /// Tokenizes, so it takes time in proportion to the documents.
    fn warm(&self, request: &Pooling, outputs: &[Vec<f32>]) {
        let chosen = match self.task() {
            Task::Rerank => {
                request.ranking(outputs).into_iter().take(request.top_n.unwrap_or(WARMED_DOCUMENTS)).collect()
            }
            _ => Vec::from_iter(0..outputs.len()),
        };
        for text in chosen.into_iter().filter_map(|index| request.text(index)) {
            self.warms
                .iter()
                .for_each(|worker| crate::warm::in_idle_time(&worker.0, text, request.cache_salt.as_deref()));
        }
    }
}
