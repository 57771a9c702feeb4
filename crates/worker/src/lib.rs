//! An engine's HTTP and metrics face, in vLLM's shapes.
//!
//! A request goes `inference` (HTTP in) → `plan` (tokens, limits) → `ranks` (which engine) → `generate` (the
//! engine) → `choice` (tokens to text) → `inference` (HTTP out). Only `kvloom_api` knows which API it speaks. `tokens`
//! has the routes that stop before the engine, and `kv` moves KV in before `generate` and out during it.
//! `images` runs beside `plan` and `kv`, and `ahead` prepares a conversation's next turn after `generate`.
//! A model that embeds or reranks has a worker of its own, in `pooling`.

mod ahead;
mod choice;
mod encoded;
mod events;
mod exchange;
mod generate;
mod images;
mod inference;
mod kv;
mod lanes;
mod metrics;
mod plan;
mod pooling;
mod ranks;
mod reset;
mod routes;
mod state;
mod stored;
mod stream;
mod structure;
mod submit;
mod tokens;
mod warm;

use std::sync::Arc;

use kvloom_engine::Engine;
use kvloom_prompt::PromptFormat;

pub use events::{EventError, EventOptions, publish_events};
pub use images::{TileMismatch, Vision};
pub use kv::{ChannelOptions, KvChannel};
pub use metrics::Metrics;
pub use pooling::PoolingWorker;
pub use state::WorkerOptions;

use crate::kv::Ledger;
use crate::ranks::Ranks;
pub use crate::ranks::cache_size;
use crate::state::{State, unix_time};

/// One engine behind the inference APIs, or several as its data-parallel ranks.
#[derive(Clone)]
pub struct Worker(Arc<Ranks>);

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
            let cache_tokens = cache_size(engine.info()).tokens + options.disk_tokens(engine.info()).unwrap_or(0);
            Arc::new(State {
                metrics: metrics.add_worker(engine.clone(), encoder.take(), &options, index),
                ledger: Ledger::new((cache_tokens as usize).max(engine.info().max_model_len)),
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

    /// To be awaited between the signal to stop and closing the port. If a router has labelled requests, the worker
    /// asks it to hand the cache over, and this lasts until it has, or has shown no interest. It has no deadline.
    pub async fn hand_over(self) {
        self.0.drain.run(&self.0.states).await;
    }

    /// Every route of a worker. Dropping a response, or the future of one, stops its work.
    pub fn router(&self) -> axum::Router {
        routes::router(self.0.clone())
    }
}
