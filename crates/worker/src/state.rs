//! A worker's options, and what each of its ranks serves with.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kvloom_api::{ApiError, AutoSpans, ResponseStore};
use kvloom_engine::{DiskTier, Engine, EngineInfo};
use kvloom_prompt::PromptFormat;
use kvloom_route::AffinityConfig;

use crate::images::Vision;
use crate::kv::{KvChannel, Ledger};
use crate::metrics::{Metrics, WorkerMetrics};

#[derive(Clone)]
pub struct WorkerOptions {
    /// The names that a request's `model` may take. The first appears in replies and metrics.
    pub model_names: Vec<String>,
    pub max_body_bytes: usize,
    /// The memory for all request bodies in flight together.
    pub body_budget: kvloom_api::BodyBudget,
    /// Without one, the worker can pull KV but offers none.
    pub channel: Option<KvChannel>,
    pub disk: Option<Arc<DiskTier>>,
    pub auto_spans: Option<AutoSpans>,
    /// Keeps each named conversation on one rank.
    pub affinity: Option<AffinityConfig>,
    /// Present if the model takes images.
    pub vision: Option<Vision>,
    /// Workers that are given clones of one store share their responses.
    pub responses: ResponseStore,
    /// How long a stream may be silent before it gets a ping.
    pub ping_interval: Duration,
}

impl WorkerOptions {
    pub fn new(model_name: impl Into<String>) -> WorkerOptions {
        WorkerOptions {
            model_names: vec![model_name.into()],
            max_body_bytes: kvloom_api::limits::BODY_BYTES,
            body_budget: kvloom_api::BodyBudget::default(),
            channel: None,
            disk: None,
            auto_spans: None,
            affinity: None,
            vision: None,
            responses: ResponseStore::default(),
            ping_interval: Duration::from_secs(5),
        }
    }

    /// The tokens whose KV the disk tier may hold, checkpoints aside.
    pub(crate) fn disk_tokens(&self, info: &EngineInfo) -> Option<u64> {
        Some(self.disk.as_ref()?.capacity(info.cache.kv_bytes()) * info.block_size as u64)
    }

    pub(crate) fn model_name(&self) -> &str {
        self.model_names.first().map_or("", String::as_str)
    }
}

/// One rank.
pub(crate) struct State {
    pub(crate) engine: Engine,
    pub(crate) prompts: Arc<PromptFormat>,
    pub(crate) options: WorkerOptions,
    /// The page that `/metrics` serves, which other workers of the process may share.
    pub(crate) page: Metrics,
    pub(crate) metrics: Arc<WorkerMetrics>,
    pub(crate) ledger: Ledger,
    pub(crate) started: u64,
}

impl State {
    /// The worker's means of taking images, or an error that blames the request's field `param`.
    pub(crate) fn vision(&self, param: &str) -> Result<&Vision, ApiError> {
        let refusal = || format!("The model `{}` takes no images.", self.options.model_name());
        self.options.vision.as_ref().ok_or_else(|| ApiError::bad_value(param, refusal()))
    }
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
