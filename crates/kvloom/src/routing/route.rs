//! `kvloom route`, and the router's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use kvloom_api::AutoSpans;
use kvloom_config::PickerConfig;
use kvloom_disagg::{Connector, EcConnector};
use kvloom_fleet::{FleetConfig, WorkerSpec};
use kvloom_net::{ApiKey, BaseUrl, ReplyTimeouts, Upstream};
use kvloom_proxy::{Gateway, GatewayConfig};
use kvloom_route::Role;

use crate::cli::config_file::ConfigFlag;
use crate::cli::environment::Env;
use crate::cli::keys_file;
use crate::cli::listen::ListenFlags;
use crate::cli::values::time_limit;
use crate::disagg::connector_ports::ConnectorPorts;
use crate::routing::placement::{PickerConfigFlag, SchedulerFlags};
use crate::routing::pool::PoolFlags;
use crate::routing::scaling::DeletionCostFlag;
use crate::routing::shared::SharedFlags;
use crate::routing::subscribe::SubscribeFlags;
use crate::worker::ranks::RankFlags;

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The workers, such as http://10.0.0.5:8000
    #[arg(value_name = "URL")]
    workers: Vec<BaseUrl>,
    /// A prefill worker, which computes long prompts for the other workers to decode. Repeat it for more
    #[arg(long, value_name = "URL")]
    prefill: Vec<BaseUrl>,
    /// An encode worker, which turns images into embeddings for the other workers. Repeat it for more
    #[arg(long, value_name = "URL")]
    encode: Vec<BaseUrl>,
    /// The API key that the router sends to its workers, as a bearer token
    #[arg(long, value_name = "KEY", env = "KVLOOM_WORKER_API_KEY", hide_env_values = true)]
    worker_api_key: Option<ApiKey>,
    /// The --auto-spans that the workers run with, so that the router counts the same documents
    #[arg(long, value_name = "SEPARATOR", num_args = 0..=1, default_missing_value = "")]
    auto_spans: Option<String>,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    events: SubscribeFlags,
    #[command(flatten)]
    pool: PoolFlags,
    #[command(flatten)]
    shared: SharedFlags,
    #[command(flatten)]
    deletion_costs: DeletionCostFlag,
    #[command(flatten)]
    listen: ListenFlags,
}

impl Command {
    pub(crate) async fn run(mut self) -> anyhow::Result<()> {
        self.listen.default_total_body_size(self.router.scheduler.placement.max_queue_bytes);
        self.listen.serve(self.start()).await
    }

    async fn start(&self) -> anyhow::Result<axum::Router> {
        let picker = self.router.picker_config.read()?;
        let mut config = self.router.config(&self.listen, picker.as_ref())?;
        let (fleet, urls) = (&mut config.fleet, Vec::from_iter(self.workers.iter().chain(&self.prefill)));
        fleet.auto_spans = self.auto_spans.as_deref().map(AutoSpans::new);
        fleet.events = self.events.open(&urls, fleet.data_parallel_size).await?;
        let found = self.pool.open(picker.and_then(|picker| picker.endpoints_file), &fleet.scheduler)?;
        let identity = found.as_ref().map(|found| found.identity.as_str());
        fleet.shared_state = self.shared.open(identity, urls.into_iter().chain(&self.encode))?;
        fleet.deletion_costs = self.deletion_costs.open(found.as_ref())?;
        fleet.pool = found.map(|found| found.pool);
        fleet.worker_key.clone_from(&self.worker_api_key);
        ensure!(
            !self.workers.is_empty() || config.admin_key.is_some() || config.fleet.pool.is_some(),
            "give the URL of a worker, a pool to follow, or --admin-key to add workers later"
        );
        let mut workers = Vec::new();
        for (urls, role) in
            [(&self.workers, Role::Decode), (&self.prefill, Role::Prefill), (&self.encode, Role::Encode)]
        {
            workers.extend(Upstream::network(urls)?.into_iter().map(|upstream| WorkerSpec {
                upstream,
                role,
                cache: None,
            }));
        }
        Ok(Gateway::start(config, workers).await?.into_app(Default::default()))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct RouterFlags {
    #[command(flatten)]
    pub(crate) scheduler: SchedulerFlags,
    #[command(flatten)]
    pub(crate) picker_config: PickerConfigFlag,
    /// How KV gets from a prefill worker to a decode worker: nixlv2, shared-storage, mooncake, offloading or sglang.
    /// With offloading, vLLM workers also pull prefixes from each other
    #[arg(long, value_name = "NAME", default_value_t)]
    kv_connector: Connector,
    /// How embeddings get from an encoder to the next worker: ec-nixl, or ec-shared-storage (also called ec-example)
    #[arg(long, value_name = "NAME", default_value_t)]
    ec_connector: EcConnector,
    #[command(flatten)]
    connector_ports: ConnectorPorts,
    /// How many more workers a request may try after one has failed it
    #[arg(long, value_name = "N", default_value_t = GatewayConfig::default().retries)]
    retries: u32,
    /// The pause between health checks of a worker
    #[arg(long, value_name = "MILLISECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(default_value_t = FleetConfig::default().health_interval.as_millis() as u32)]
    health_interval_ms: u32,
    /// How long a worker may take over a health check. A slower one is marked down, unless it is streaming tokens
    /// [default: 10s, or --worker-timeout if that is less]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    health_timeout: Option<Duration>,
    /// When a worker has passed no health check for this long, its stalled requests move to others; 0 is never
    #[arg(long, value_name = "SECONDS")]
    #[arg(default_value_t = FleetConfig::default().worker_timeout.unwrap_or_default().as_secs())]
    worker_timeout: u64,
    /// How long a worker may take over the first byte of a reply, or all of an unstreamed one; 0 is no limit
    /// [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    reply_timeout: Option<Duration>,
    /// How long a worker may be silent in the middle of a reply; 0 leaves that to --reply-timeout [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    stall_timeout: Option<Duration>,
    /// A key that clients must show. Repeat it to give each tenant its own
    #[arg(long, value_name = "KEY", env = "KVLOOM_API_KEY", hide_env_values = true)]
    api_key: Vec<ApiKey>,
    /// A YAML list of tenants' keys, each `{name, key}` and perhaps a `salt` that keeps the tenant's cache its own. It is
    /// read again when it changes, and each tenant's usage appears in the metrics
    #[arg(long, value_name = "FILE")]
    api_keys: Option<PathBuf>,
    /// The key to the routes that add and drain workers and reset their caches, which are off without one
    #[arg(long, value_name = "KEY", env = "KVLOOM_ADMIN_KEY", hide_env_values = true)]
    admin_key: Option<ApiKey>,
    #[command(flatten)]
    ranks: RankFlags,
}

impl RouterFlags {
    pub(crate) fn config(&self, listen: &ListenFlags, picker: Option<&PickerConfig>) -> anyhow::Result<GatewayConfig> {
        let default = self.scheduler.fleet(&self.ranks.conversations, picker, self.kv_connector)?;
        let worker_timeout = (self.worker_timeout > 0).then(|| Duration::from_secs(self.worker_timeout));
        let health_timeout = default.health_timeout.min(worker_timeout.unwrap_or(Duration::MAX));
        Ok(GatewayConfig {
            fleet: FleetConfig {
                data_parallel_size: self.ranks.data_parallel_size,
                health_interval: Duration::from_millis(self.health_interval_ms.into()),
                health_timeout: self.health_timeout.unwrap_or(health_timeout),
                worker_timeout,
                reply_timeouts: ReplyTimeouts {
                    first_byte: self.reply_timeout.unwrap_or(default.reply_timeouts.first_byte),
                    stall: self.stall_timeout.unwrap_or(default.reply_timeouts.stall),
                },
                ..default
            },
            disagg: kvloom_disagg::Config {
                connector: self.kv_connector,
                ec_connector: Some(self.ec_connector),
                ..self.connector_ports.config(&Env::PROCESS, 1)?
            },
            max_body_size: listen.max_body_size(),
            max_total_body_size: listen.max_total_body_size(),
            retries: self.retries,
            api_keys: match &self.api_keys {
                Some(path) => keys_file::follow(path, &self.api_key)?,
                None => self.api_key.iter().cloned().collect(),
            },
            admin_key: self.admin_key.clone(),
            default_models: Vec::new(),
        })
    }
}
