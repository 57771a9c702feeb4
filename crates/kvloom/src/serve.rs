//! `kvloom serve`: the router of `route` before the workers of `engine`, with no sockets between them.

use kvloom_gateway::{Gateway, GatewayConfig, Upstream};

use crate::engine::{EngineFlags, Started};
use crate::listen::ListenFlags;
use crate::route::RouterFlags;

const MAX_WORKERS: i64 = 256;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// Engines to run. Each has its own KV cache, and all share one copy of the weights
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS))]
    workers: u16,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    listen: ListenFlags,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        self.listen.serve(self.start()).await
    }

    async fn start(&self) -> anyhow::Result<axum::Router> {
        let Started { workers, metrics, info } = self.engine.start(self.workers.into(), &self.listen).await?;
        let upstreams = workers.iter().enumerate().map(|(index, worker)| Upstream::in_process(index, worker.router()));
        let cache_tokens = (info.num_blocks * info.block_size) as u64;
        let config = GatewayConfig { cache_tokens, ..self.router.config(&self.listen) };
        Ok(Gateway::start(config, upstreams.collect()).await.into_app(metrics.registry()))
    }
}
