//! The flags that shape the router's decisions, whether it is real or simulated.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use kvloom_route::{Policy, QueueSize, RouterConfig};

use crate::worker::ranks::RankFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Router")]
pub(crate) struct PlacementFlags {
    /// With prefill workers, this many uncached tokens split a request
    #[arg(long, value_name = "TOKENS", default_value_t = RouterConfig::default().min_split_tokens)]
    min_split_tokens: u64,
    /// The most requests that one worker is given at a time [default: no limit]
    #[arg(long, value_name = "N")]
    max_in_flight: Option<NonZeroU64>,
    /// The most requests that wait in the router. More get 429
    #[arg(long, value_name = "N", default_value_t = RouterConfig::default().queue_limit.requests)]
    max_queue_requests: usize,
    /// The most memory that the bodies of waiting requests may take
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(RouterConfig::default().queue_limit.bytes))]
    pub(crate) max_queue_bytes: ByteSize,
    /// The longest that the workers may need to compute their prompts, such as 5s [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    max_queue_time: Option<Duration>,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

impl PlacementFlags {
    pub(crate) fn config(&self, policy: Policy) -> anyhow::Result<RouterConfig> {
        Ok(RouterConfig {
            policy,
            queue_limit: QueueSize { requests: self.max_queue_requests, bytes: self.max_queue_bytes.as_u64() },
            max_queue_time: self.max_queue_time.map(|time| time.as_secs_f64()),
            max_in_flight: self.max_in_flight.map(NonZeroU64::get),
            min_split_tokens: self.min_split_tokens,
            affinity: self.ranks.affinity()?,
        })
    }
}
