//! `kvloom coordinator`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use kvloom_net::{ServerTls, Timeouts, serve_with};
use kvloom_proxy::coordinator::Coordinator;
use kvloom_proxy::coordinator::config::Config;

use crate::cli::listen::{bind, stop_signal};
use crate::cli::yaml::{read_text, refuse_blanks};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The YAML file of the server, the gateway and the pipeline. COORDINATOR_* variables win over it
    #[arg(long, value_name = "FILE", default_value = "config/coordinator/coordinator.yaml")]
    config: PathBuf,
    /// How much to log, from 1 to 5 [default: the file's log_level]
    #[arg(short = 'v', long = "v", value_name = "LEVEL")]
    verbosity: Option<u8>,
    /// The address to listen on [default: that of the file's listen_addr]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 takes a free one [default: that of the file's listen_addr]
    #[arg(long)]
    port: Option<u16>,
}

/// A file's settings, under the environment's, and the places of the keys that mean nothing.
pub(crate) fn parse(text: &str) -> anyhow::Result<(Config, Vec<String>)> {
    let parsed = Config::parse(text, |name| std::env::var(name).ok())?;
    refuse_blanks(text, &["server", "pipeline", "params"])?;
    Ok(parsed)
}

fn load(path: &Path) -> anyhow::Result<Config> {
    let parsed = read_text(path).and_then(|text| parse(&text));
    let (config, ignored) = parsed.with_context(|| format!("cannot use {}", path.display()))?;
    ignored.iter().for_each(|place| tracing::warn!("ignoring {place:?} in {}: it is no setting", path.display()));
    Ok(config)
}

impl Command {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let config = load(&self.config)?;
        let server = config.server.clone();
        let (host, port) = server.host_and_port().context("server.listen_addr is not valid")?;
        let listener = bind(self.host.as_deref().or(host), self.port.unwrap_or(port)).await?;
        let (scheme, tls) = match (server.secure_serving, server.cert_path.as_str()) {
            (false, _) => ("http", None),
            (true, "") => ("https", Some(ServerTls::self_signed()?)),
            (true, folder) => ("https", Some(ServerTls::from_folder(folder.as_ref())?)),
        };
        let verbosity = self.verbosity.unwrap_or(config.log_level);
        let (app, stop) = (Coordinator::new(config)?.into_app(), stop_signal()?);
        tracing::info!("listening on {scheme}://{}", listener.local_addr()?);
        crate::cli::log::set_verbosity(verbosity);
        let shutdown = server.shutdown_timeout.0;
        let timeouts = Timeouts { client: server.client_timeout.duration(), shutdown, ..Timeouts::default() };
        serve_with(listener, tls, app, timeouts, stop).await;
        Ok(())
    }
}
