//! An engine's HTTP and metrics face, in vLLM's shapes.
//!
//! A request goes `inference` (HTTP in) → `plan` (tokens, limits) → `ranks` (which engine) → `generate` (the
//! engine) → `choice` (tokens to text) → `inference` (HTTP out). Only `kvloom_api` knows which API it speaks. `tokens`
//! has the routes that stop before the engine, and `kv` moves KV in before `generate` and out during it.
//! `images` runs beside `plan` and `kv`.

mod choice;
mod events;
mod exchange;
mod generate;
mod images;
mod inference;
mod kv;
mod lanes;
mod metrics;
mod plan;
mod ranks;
mod routes;
mod structure;
mod submit;
mod tokens;
mod warm;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use kvloom_api::AutoSpans;
use kvloom_engine::{DiskTier, Engine};
use kvloom_prompt::PromptFormat;
use kvloom_route::AffinityConfig;

pub use events::{EventError, EventOptions, publish_events};
pub use images::{TileMismatch, Vision};
pub use kv::{ChannelOptions, KvChannel};
pub use metrics::Metrics;

use crate::metrics::WorkerMetrics;
use crate::ranks::Ranks;
pub use crate::ranks::cache_size;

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
        }
    }

    fn model_name(&self) -> &str {
        self.model_names.first().map_or("", String::as_str)
    }
}

/// One engine behind the inference APIs, or several as its data-parallel ranks.
#[derive(Clone)]
pub struct Worker(Arc<Ranks>);

/// One rank.
struct State {
    engine: Engine,
    prompts: Arc<PromptFormat>,
    options: WorkerOptions,
    /// The page that `/metrics` serves, which other workers of the process may share.
    page: Metrics,
    metrics: Arc<WorkerMetrics>,
    started: u64,
}

impl Worker {
    /// Adds the series of each of `engines`, which are equal, to `metrics`, labelled from `engine="{first}"` on.
    pub fn new(
        engines: &[Engine],
        prompts: Arc<PromptFormat>,
        options: WorkerOptions,
        metrics: &Metrics,
        first: usize,
    ) -> Worker {
        // The ranks share one encoder, which is counted among the first one's metrics.
        let mut encoder = options.vision.as_ref().map(|vision| vision.encoder.clone());
        if let (Some(channel), Some(encoder)) = (&options.channel, &encoder) {
            channel.add_encoder(encoder.clone());
        }
        let started = unix_time();
        let states = engines.iter().zip(first..).map(|(engine, index)| {
            Arc::new(State {
                metrics: metrics.add_worker(engine.clone(), encoder.take(), options.model_name(), index),
                page: metrics.clone(),
                started,
                engine: engine.clone(),
                prompts: prompts.clone(),
                options: options.clone(),
            })
        });
        Worker(Arc::new(Ranks::new(states.collect(), options.affinity)))
    }

    pub fn takes_images(&self) -> bool {
        self.0.states[0].options.vision.is_some()
    }

    /// Every route of a worker. Dropping a response, or the future of one, stops its work.
    pub fn router(&self) -> axum::Router {
        routes::router(self.0.clone())
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
