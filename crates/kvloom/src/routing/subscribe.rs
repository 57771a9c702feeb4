//! The flags that give a router its workers' KV events.

use std::sync::Arc;

use anyhow::ensure;
use kvloom_api::kv_events::Address;
use kvloom_fleet::events::{EventSources, Rule};
use kvloom_net::BaseUrl;

#[derive(clap::Args)]
#[command(next_help_heading = "KV events")]
pub(crate) struct SubscribeFlags {
    /// Subscribe to the workers' KV events, for a precise prefix index. ENDPOINT is a port on each worker's host,
    /// such as 5557, or tcp://HOST:PORT or ipc://PATH. Repeat it as URL=ENDPOINT to set each worker's own
    #[arg(long, value_name = "[URL=]ENDPOINT")]
    kv_events: Vec<Rule>,
    /// The replay sockets of the workers' KV events, from which the router fetches events that it missed
    #[arg(long, value_name = "[URL=]ENDPOINT")]
    kv_events_replay: Vec<Rule>,
    /// Listen for workers' KV events at this address, such as tcp://*:5557. Their topics must be kv@HOST:PORT@MODEL
    #[arg(long, value_name = "ENDPOINT")]
    kv_events_listen: Option<Address>,
}

impl SubscribeFlags {
    pub(crate) async fn open(&self, workers: &[&BaseUrl], ranks: usize) -> anyhow::Result<Option<Arc<EventSources>>> {
        let Self { kv_events: live, kv_events_replay: replay, kv_events_listen: listen } = self;
        if live.is_empty() && listen.is_none() {
            ensure!(replay.is_empty(), "--kv-events-replay needs --kv-events or --kv-events-listen");
            return Ok(None);
        }
        let sources = EventSources::open(live.clone(), replay.clone(), listen.as_ref(), ranks).await?;
        sources.check(workers, ranks)?;
        Ok(Some(Arc::new(sources)))
    }
}
