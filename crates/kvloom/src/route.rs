//! `kvloom route`, and the router's flags.

use kvloom_gateway::{BaseUrl, Gateway, GatewayConfig, Upstream};
use kvloom_route::Policy;

use crate::listen::ListenFlags;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The workers, such as http://10.0.0.5:8000
    #[arg(value_name = "URL", required = true)]
    workers: Vec<BaseUrl>,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    listen: ListenFlags,
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let start = async {
            let gateway = Gateway::start(self.router.config(&self.listen), Upstream::network(&self.workers)?).await;
            Ok(gateway.into_app(Default::default()))
        };
        self.listen.serve(start).await
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct RouterFlags {
    /// How a worker is chosen: cost or round-robin
    #[arg(long, default_value_t)]
    policy: Policy,
}

impl RouterFlags {
    pub(crate) fn config(&self, listen: &ListenFlags) -> GatewayConfig {
        GatewayConfig { policy: self.policy, max_body_size: listen.max_body_size(), ..GatewayConfig::default() }
    }
}
