use std::time::Duration;

use kvloom_route::{Policy, Tokens};

#[derive(Clone, Debug)]
pub struct GatewayConfig {
    pub policy: Policy,
    /// In bytes. A larger request gets 413.
    pub max_body_size: usize,
    /// How much the index remembers of each worker: ideally, the size of its KV cache.
    pub cache_tokens: Tokens,
    /// The pause between health checks of one worker.
    pub health_interval: Duration,
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            max_body_size: kvloom_api::limits::BODY_BYTES,
            cache_tokens: 1 << 20,
            health_interval: Duration::from_secs(1),
        }
    }
}
