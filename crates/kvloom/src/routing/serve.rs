//! `kvloom serve`: the router of `route` before the workers of `engine`, with no sockets between them.

use anyhow::ensure;
use kvloom_fleet::WorkerSpec;
use kvloom_net::Upstream;
use kvloom_proxy::Gateway;
use kvloom_route::Role;
use kvloom_worker::Worker;

use crate::cli::config_file::ConfigFlag;
use crate::cli::listen::ListenFlags;
use crate::cli::values::whole;
use crate::routing::route::RouterFlags;
use crate::worker::engine::EngineFlags;
use crate::worker::start::{Layout, Started};

const MAX_WORKERS: u64 = 256;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// Engines that answer requests. Each has its own KV cache, and all share one copy of the weights
    #[arg(long, visible_alias = "decode", value_name = "N", default_value_t = 1, value_parser = whole::<u16>(1..=MAX_WORKERS))]
    workers: u16,
    /// Engines that only compute long prompts, for the --workers to decode
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = whole::<u16>(0..=MAX_WORKERS))]
    prefill: u16,
    /// Engines that only encode images, for the other engines
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = whole::<u16>(0..=MAX_WORKERS))]
    encode: u16,
    /// In idle time, compute the KV of each document that is embedded or ranked highly, so that prompts find it as a span
    #[arg(long)]
    warm_spans: bool,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    engine: EngineFlags,
    /// More models to serve on the same port and cores: for chat, embeddings or reranking. A request that names no
    /// model goes to the first that serves its route
    #[arg(value_name = "MODEL", help_heading = None)]
    more_models: Vec<String>,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    listen: ListenFlags,
}

impl Command {
    pub(crate) async fn run(mut self) -> anyhow::Result<()> {
        self.listen.default_total_body_size(self.router.scheduler.placement.max_queue_bytes);
        self.listen.serve(self.start()).await
    }

    async fn start(&self) -> anyhow::Result<axum::Router> {
        let counts = [(Role::Decode, self.workers), (Role::Prefill, self.prefill), (Role::Encode, self.encode)];
        let roles: Vec<_> = counts.into_iter().flat_map(|(role, count)| vec![role; count.into()]).collect();
        let mut config = self.router.config(&self.listen, self.router.picker_config.read()?.as_ref())?;
        config.fleet.auto_spans = self.engine.auto_spans();
        // The router chooses among all ranks of all workers, so the workers have no choice to make.
        let (workers, ranks) = (roles.len(), config.fleet.data_parallel_size);
        let (more_models, warms_spans) = (&self.more_models, self.warm_spans);
        // These workers pass KV only to each other.
        let layout = Layout { workers, ranks, affinity: None, channel_host: "127.0.0.1", more_models, warms_spans };
        let Started { models, metrics } = self.engine.start(layout, &self.listen).await?;
        let takes_images = models.iter().flat_map(|model| &model.workers).any(Worker::takes_images);
        ensure!(self.encode == 0 || takes_images, "--encode needs a model that takes images");
        if models.len() > 1 {
            config.default_models = models.iter().map(|model| (model.task, model.name.clone())).collect();
        }
        let mut specs = Vec::new();
        for model in models {
            for (router, &role) in model.routers.into_iter().zip(&roles) {
                let cache = model.info.as_ref().map(kvloom_worker::cache_size);
                specs.push(WorkerSpec { upstream: Upstream::in_process(specs.len(), router), role, cache });
            }
        }
        Ok(Gateway::start(config, specs).await?.into_app(metrics.registry()))
    }
}
