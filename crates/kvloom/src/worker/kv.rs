//! The flags that let KV leave an engine: for another worker, or for disk.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use kvloom_engine::{DiskError, DiskTier, Engine};
use kvloom_worker::{ChannelOptions, KvChannel};
use tokio::net::TcpListener;

#[derive(clap::Args)]
#[command(next_help_heading = "KV transfer and disk")]
pub(crate) struct KvFlags {
    /// Keep prompts' KV in this folder too. It survives a restart, and engines can share it
    #[arg(long, value_name = "FOLDER")]
    kv_cache_dir: Option<PathBuf>,
    /// The most that the folder may hold
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize::gib(10), requires = "kv_cache_dir")]
    kv_cache_dir_size: ByteSize,
    /// The port from which other workers pull KV; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    kv_transfer_port: u16,
    /// The name that other workers dial for it [default: the address that each request came to]
    #[arg(long, value_name = "HOST")]
    kv_transfer_host: Option<String>,
    /// How long KV waits for a decode worker that never comes
    #[arg(long, value_name = "SECONDS", default_value_t = ChannelOptions::default().lease_duration.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    kv_lease_duration: u64,
}

impl KvFlags {
    pub(crate) async fn channel(&self, host: &str) -> anyhow::Result<KvChannel> {
        let port = self.kv_transfer_port;
        let listener = TcpListener::bind((host, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on --kv-transfer-port {port} of {host}"))?;
        let options = ChannelOptions {
            advertised_host: self.kv_transfer_host.clone(),
            lease_duration: Duration::from_secs(self.kv_lease_duration),
        };
        Ok(KvChannel::start(listener, options)?)
    }

    pub(crate) fn disk(&self, engine: &Engine) -> Result<Option<Arc<DiskTier>>, DiskError> {
        let (limit, block_bytes) = (self.kv_cache_dir_size.as_u64(), engine.store().block_bytes());
        let open = |root: &PathBuf| DiskTier::open(root, limit, engine.kv_format().clone(), block_bytes).map(Arc::new);
        self.kv_cache_dir.as_ref().map(open).transpose()
    }
}
