//! `--kv-events-config`, with vLLM's keys and defaults.

use anyhow::Context;
use kvloom_api::kv_events::Address;
use kvloom_engine::Engine;
use kvloom_worker::{EventOptions, publish_events};
use serde::Deserialize;

#[derive(clap::Args)]
#[command(next_help_heading = "KV events")]
pub(crate) struct PublishFlags {
    /// Publish what the cache stores and evicts, as vLLM does, such as
    /// {"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Config>(json))]
    kv_events_config: Option<Config>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    enable_kv_cache_events: Option<bool>,
    publisher: Option<Publisher>,
    endpoint: Address,
    replay_endpoint: Option<Address>,
    topic: String,
    buffer_steps: usize,
    max_queue_size: usize,
    /// The socket's queue has a fixed length.
    #[serde(rename = "hwm")]
    _hwm: usize,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Publisher {
    Null,
    Zmq,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enable_kv_cache_events: None,
            publisher: None,
            endpoint: Address::Tcp { host: "*".into(), port: 5557 },
            replay_endpoint: None,
            topic: String::new(),
            buffer_steps: 10_000,
            max_queue_size: 100_000,
            _hwm: 0,
        }
    }
}

impl Config {
    /// vLLM turns events on by the first key. SGLang has only the second.
    fn is_on(&self) -> bool {
        self.enable_kv_cache_events.unwrap_or(self.publisher.is_some()) && self.publisher != Some(Publisher::Null)
    }
}

impl PublishFlags {
    /// Each engine publishes as the rank of its position.
    pub(crate) async fn start(&self, engines: &[Engine]) -> anyhow::Result<()> {
        let Some(config) = self.kv_events_config.clone() else { return Ok(()) };
        if !config.is_on() {
            tracing::warn!("KV events are off: they need \"enable_kv_cache_events\": true and the zmq publisher");
            return Ok(());
        }
        let Config { endpoint, replay_endpoint, topic, buffer_steps, max_queue_size, .. } = config;
        let options = EventOptions { endpoint, replay_endpoint, topic, buffer_steps, max_queue_size };
        for (rank, engine) in engines.iter().enumerate() {
            publish_events(engine, &options, rank).await.context("--kv-events-config")?;
        }
        Ok(())
    }
}
