//! The flags that make replicas of `route` or `epp` act as one.

use anyhow::{Context, ensure};
use kvloom_fleet::SharedState;
use kvloom_net::BaseUrl;
use xxhash_rust::xxh3::xxh3_64;

const MAX_NAME_BYTES: usize = 256;

#[derive(clap::Args)]
#[command(next_help_heading = "Replicas")]
pub(crate) struct SharedFlags {
    /// The Valkey or Redis through which replicas share their routing state: redis://[USER:PASSWORD@]HOST:PORT, or
    /// rediss://… for TLS
    // A plain string, since clap would print one that it cannot parse, password and all.
    #[arg(long, value_name = "URL", env = "KVLOOM_SHARED_STATE", hide_env_values = true)]
    shared_state: Option<String>,
    /// Replicas share state with those of the same name [default: made from the pool's name and the workers' URLs]
    #[arg(long, value_name = "NAME", requires = "shared_state")]
    shared_state_name: Option<String>,
}

impl SharedFlags {
    /// `pool` and `workers` are what the command was told to route to.
    pub(crate) fn open<'a>(
        &self,
        pool: Option<&str>,
        workers: impl Iterator<Item = &'a BaseUrl>,
    ) -> anyhow::Result<Option<SharedState>> {
        let Some(url) = &self.shared_state else { return Ok(None) };
        let name = self.shared_state_name.clone().unwrap_or_else(|| {
            let mut parts = Vec::from_iter(workers.map(BaseUrl::to_string).chain(pool.map(str::to_owned)));
            parts.sort_unstable();
            parts.dedup();
            format!("{:016x}", xxh3_64(parts.join("\n").as_bytes()))
        });
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic()),
            "--shared-state-name must be 1 to {MAX_NAME_BYTES} ASCII characters, with no spaces"
        );
        Ok(Some(SharedState::new(url.trim(), &name).context("cannot use --shared-state")?))
    }
}
