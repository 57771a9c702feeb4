//! `kvloom serve`: the router of `route` before the workers of `engine`, with no sockets between them.

use anyhow::ensure;
use kvloom_fleet::WorkerSpec;
use kvloom_net::Upstream;
use kvloom_proxy::Gateway;
use kvloom_route::Role;

use crate::cli::config_file::ConfigFlag;
use crate::cli::listen::ListenFlags;
use crate::cli::values::whole;
use crate::routing::route::RouterFlags;
use crate::worker::engine::{EngineFlags, Layout, Started};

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
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    engine: EngineFlags,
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
        let layout = Layout { workers, ranks, affinity: None };
        let Started { workers, metrics, info } = self.engine.start(layout, &self.listen).await?;
        ensure!(self.encode == 0 || workers[0].takes_images(), "--encode needs a model that takes images");
        let cache = kvloom_worker::cache_size(&info);
        let specs = workers.iter().enumerate().map(|(index, worker)| WorkerSpec {
            upstream: Upstream::in_process(index, worker.router()),
            role: roles[index],
            cache: Some(cache),
        });
        Ok(Gateway::start(config, specs.collect()).await?.into_app(metrics.registry()))
    }
}
