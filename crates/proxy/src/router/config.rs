use std::sync::Arc;
use std::time::Duration;

use kvloom_api::AutoSpans;
use kvloom_fleet::discovery::PoolWatch;
use kvloom_fleet::events::EventSources;
use kvloom_net::{ApiKey, ReplyTimeouts};
use kvloom_route::RouterConfig;

#[derive(Clone, Debug)]
pub struct GatewayConfig {
    pub router: RouterConfig,
    /// How a request is split, if there are prefill workers.
    pub disagg: kvloom_disagg::Config,
    /// How the workers find documents in prompts that mark none.
    pub auto_spans: Option<AutoSpans>,
    /// The ranks of each worker. With more than one, each is an endpoint of its own.
    pub data_parallel_size: usize,
    /// With these, requests are matched by the precise index.
    pub events: Option<Arc<EventSources>>,
    /// More workers, which come and go, and the policies for requests to them.
    pub pool: Option<PoolWatch>,
    /// In bytes. A larger request gets 413.
    pub max_body_size: usize,
    /// In bytes, for all request bodies in flight together. More get 503.
    pub max_total_body_size: usize,
    /// The pause between health checks of one worker.
    pub health_interval: Duration,
    /// How long a worker may take over one health check.
    pub health_timeout: Duration,
    /// A worker that passes no health check for this long fails the requests on which it is silent.
    pub worker_timeout: Option<Duration>,
    pub reply_timeouts: ReplyTimeouts,
    /// How many more workers a request may try after one has failed it.
    pub retries: u32,
    /// If there are any, a client must show one.
    pub api_keys: Vec<ApiKey>,
    /// Opens the routes that change the fleet.
    pub admin_key: Option<ApiKey>,
    /// Sent to workers in place of the client's.
    pub worker_key: Option<ApiKey>,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            router: RouterConfig::default(),
            disagg: kvloom_disagg::Config::default(),
            auto_spans: None,
            data_parallel_size: 1,
            events: None,
            pool: None,
            max_body_size: kvloom_api::limits::BODY_BYTES,
            max_total_body_size: kvloom_api::limits::TOTAL_BODY_BYTES,
            health_interval: Duration::from_secs(1),
            health_timeout: Duration::from_secs(10),
            worker_timeout: Some(Duration::from_secs(20)),
            reply_timeouts: ReplyTimeouts::default(),
            retries: 2,
            api_keys: Vec::new(),
            admin_key: None,
            worker_key: None,
        }
    }
}
