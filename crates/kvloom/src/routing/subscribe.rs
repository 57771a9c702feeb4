//! The flags that give a router its workers' KV events.

use std::sync::Arc;

use anyhow::ensure;
use kvloom_api::kv_events::Address;
use kvloom_fleet::events::{EventSources, Rule};
use kvloom_net::BaseUrl;

#[derive(clap::Args)]
#[command(next_help_heading = "KV events")]
pub(crate) struct SubscribeFlags {
    /// Match requests against what workers say that they hold. ENDPOINT is a port on each worker's host, such as
    /// 5557, or tcp://HOST:PORT or ipc://PATH. Repeat it to give workers their own
    #[arg(long, value_name = "[URL=]ENDPOINT")]
    kv_events: Vec<Rule>,
    /// The replay sockets of the workers' KV events, which fill in what the router missed
    #[arg(long, value_name = "[URL=]ENDPOINT")]
    kv_events_replay: Vec<Rule>,
    /// Take the events of workers that dial the router, such as tcp://*:5557. Their topics must be kv@HOST:PORT@MODEL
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
