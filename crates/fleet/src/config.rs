//! A fleet's settings.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use kvloom_api::AutoSpans;
use kvloom_config::{DataLayer, RequestRules};
use kvloom_net::keys::X_API_KEY;
use kvloom_net::{ApiKey, ReplyTimeouts};
use kvloom_route::{ScalingGoal, SchedulerConfig};

use crate::discovery::PoolWatch;
use crate::events::EventSources;
use crate::{DeletionCosts, SharedState};

#[derive(Clone, Debug)]
pub struct FleetConfig {
    pub scheduler: SchedulerConfig,
    /// Seeds the scheduler's random choices. With `None`, each run differs.
    pub seed: Option<u64>,
    /// What an llm-d config has fetched from the workers.
    pub data: DataLayer,
    /// Set with an llm-d config, under which llm-d's request headers are obeyed too.
    pub rules: Option<RequestRules>,
    /// How the workers find documents in prompts that mark none.
    pub auto_spans: Option<AutoSpans>,
    /// The ranks behind each worker's address. With more than one, each is an endpoint of its own.
    pub data_parallel_size: usize,
    /// Where the workers' KV events come from, in place of those that `data` names.
    pub events: Option<Arc<EventSources>>,
    /// More workers, which come and go, and the objectives and model rewrites for requests to them.
    pub pool: Option<PoolWatch>,
    /// Where replicas share what they know.
    pub shared_state: Option<SharedState>,
    /// The targets for which the metrics say how many workers are needed.
    pub scaling: ScalingGoal,
    /// Set if the pool's pods are told what their caches are worth.
    pub deletion_costs: Option<DeletionCosts>,
    /// The least pause between two fetches of a page that `data` names.
    pub refresh_interval: Duration,
    /// Whether workers are checked, and drained when they leave. If not, discovery alone says which are up.
    pub checks_health: bool,
    /// The pause between health checks of one worker.
    pub health_interval: Duration,
    /// How long a worker may take over one health check.
    pub health_timeout: Duration,
    /// A worker that passes no health check for this long fails the requests on which it is silent.
    pub worker_timeout: Option<Duration>,
    pub reply_timeouts: ReplyTimeouts,
    /// Whether a client's key is meant for the router, and so is kept from the workers.
    pub hides_client_keys: bool,
    /// The key that workers are sent in place of the client's.
    pub worker_key: Option<ApiKey>,
}

impl Default for FleetConfig {
    fn default() -> Self {
        Self {
            scheduler: SchedulerConfig::default(),
            seed: None,
            data: DataLayer::default(),
            rules: None,
            auto_spans: None,
            data_parallel_size: 1,
            events: None,
            pool: None,
            shared_state: None,
            scaling: ScalingGoal::default(),
            deletion_costs: None,
            refresh_interval: Duration::from_millis(50),
            checks_health: true,
            health_interval: Duration::from_secs(1),
            health_timeout: Duration::from_secs(10),
            worker_timeout: Some(Duration::from_secs(20)),
            reply_timeouts: ReplyTimeouts::default(),
            hides_client_keys: false,
            worker_key: None,
        }
    }
}

impl FleetConfig {
    /// Puts the workers' key in `headers`. A client's key stays there only if the router has no keys of its own.
    pub fn authorize(&self, headers: &mut HeaderMap) {
        if self.hides_client_keys || self.worker_key.is_some() {
            headers.remove(AUTHORIZATION);
            headers.remove(X_API_KEY);
        }
        if let Some(ApiKey(value)) = &self.worker_key {
            headers.insert(AUTHORIZATION, value.clone());
        }
    }
}
