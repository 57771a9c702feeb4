//! The router's settings and state.

use std::sync::Arc;

use kvloom_api::Task;
use kvloom_disagg::Protocol;
use kvloom_fleet::{Fleet, FleetConfig, StartError, WorkerSpec};
use kvloom_net::intake::Intake;
use kvloom_net::{ApiKey, ApiKeys};

#[derive(Clone, Debug)]
pub struct GatewayConfig {
    pub fleet: FleetConfig,
    /// How a request is split, if there are prefill workers.
    pub disagg: kvloom_disagg::Config,
    /// A request of more bytes than this gets 413.
    pub max_body_size: usize,
    /// The bytes that all request bodies in flight may take together. More get 503.
    pub max_total_body_size: usize,
    /// How many more workers a request may try after one has failed it.
    pub retries: u32,
    /// If there are any, a client must show one of these keys.
    pub api_keys: ApiKeys,
    /// The key to the routes that change the fleet.
    pub admin_key: Option<ApiKey>,
    /// A request that names no model goes to the first of these that serves its route, or else to the very first.
    pub default_models: Vec<(Task, String)>,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            fleet: FleetConfig::default(),
            disagg: kvloom_disagg::Config::default(),
            max_body_size: kvloom_api::limits::BODY_BYTES,
            max_total_body_size: kvloom_api::limits::TOTAL_BODY_BYTES,
            retries: 2,
            api_keys: ApiKeys::default(),
            admin_key: None,
            default_models: Vec::new(),
        }
    }
}

impl GatewayConfig {
    pub(super) fn default_model(&self, path: &str) -> Option<&String> {
        let serving = self.default_models.iter().find(|&&(task, _)| task == Task::of_path(path));
        serving.or(self.default_models.first()).map(|(_, model)| model)
    }

    pub(super) fn pooling_models(&self) -> Vec<&str> {
        self.default_models.iter().filter(|&&(task, _)| task != Task::Generate).map(|(_, model)| &**model).collect()
    }
}

/// The router as an HTTP proxy.
#[derive(Clone, Debug)]
pub struct Gateway {
    pub(super) config: Arc<GatewayConfig>,
    pub(super) fleet: Arc<Fleet>,
    pub(super) intake: Intake,
    pub(super) protocol: Arc<Protocol>,
}

impl Gateway {
    /// Returns once each worker's health has been checked, so that the first request finds those that are up.
    pub async fn start(mut config: GatewayConfig, workers: Vec<WorkerSpec>) -> Result<Self, StartError> {
        if config.disagg.connector.needs_prefill() {
            config.fleet.scheduler.policy.min_split_tokens = 0;
        }
        config.fleet.hides_client_keys = config.api_keys.are_required();
        config.fleet.shared_state.iter_mut().for_each(|shared| shared.follows_adds = config.admin_key.is_some());
        Ok(Self {
            fleet: Fleet::start(config.fleet.clone(), workers).await?,
            intake: Intake::new(config.max_body_size, config.max_total_body_size),
            protocol: Arc::new(Protocol::new(config.disagg.clone())),
            config: Arc::new(config),
        })
    }
}
