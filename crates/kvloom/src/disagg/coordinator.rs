//! `kvloom coordinator`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use kvloom_net::{Timeouts, TlsPolicy, serve_with};
use kvloom_proxy::coordinator::Coordinator;
use kvloom_proxy::coordinator::config::{Config, Server};

use crate::cli::go_flags::{IgnoredArguments, go_style};
use crate::cli::listen::{bind, stop_signal};
use crate::cli::origins::OriginsFlag;
use crate::cli::telemetry::trace_by_environment;
use crate::cli::tls::{Serving, scheme};
use crate::cli::yaml::{read_text, refuse_blanks};

#[derive(clap::Args)]
#[command(args_override_self = true, mut_args = go_style)]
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
    /// Export OpenTelemetry traces to the receiver in OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(long)]
    tracing: Option<bool>,
    #[command(flatten)]
    origins: OriginsFlag,
    #[command(flatten)]
    overrides: ServerFlags,
    #[command(flatten)]
    _ignored: IgnoredArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "In place of the file's server settings")]
struct ServerFlags {
    /// Serve HTTPS
    #[arg(long, alias = "secure-coordinator")]
    secure_serving: Option<bool>,
    /// A folder with tls.crt and tls.key. Without one, HTTPS has a self-signed certificate
    #[arg(long, value_name = "FOLDER")]
    cert_path: Option<String>,
    /// The oldest TLS version to accept: VersionTLS12 or VersionTLS13
    #[arg(long, value_name = "VERSION")]
    tls_min_version: Option<String>,
    /// The cipher suites to allow with TLS 1.2, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
    #[arg(long, value_name = "NAMES")]
    tls_cipher_suites: Option<Vec<String>>,
    /// The port of /metrics; 0 or less is none
    #[arg(long, value_name = "PORT", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(..=65_535))]
    metrics_port: Option<i32>,
    /// Serve /metrics over TLS, with the tls.crt and tls.key in this folder
    #[arg(long, value_name = "FOLDER")]
    metrics_cert_dir: Option<String>,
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
        trace_by_environment(self.tracing, "coordinator")?;
        let config = load(&self.config)?;
        let server = self.overrides.over(config.server.clone());
        let policy =
            TlsPolicy::named(&server.tls_min_version, &server.tls_cipher_suites).context("--tls-min-version")?;
        let tls = Serving::new(server.secure_serving, Some(&server.cert_path)).open(&policy)?;
        let metrics_tls = Serving::if_given(Some(&server.metrics_cert_dir)).open(&policy)?;
        let (host, port) = server.host_and_port().context("server.listen_addr is not valid")?;
        let host = self.host.as_deref().or(host);
        let listener = bind(host, self.port.unwrap_or(port)).await?;
        let metrics_port = u16::try_from(server.metrics_port).ok().filter(|&port| port > 0);
        let metrics = OptionFuture::from(metrics_port.map(|port| bind(host, port))).await.transpose()?;
        let verbosity = self.verbosity.unwrap_or(config.log_level);
        let (coordinator, stop) = (Coordinator::new(config)?, stop_signal()?.shared());
        if let Some(metrics) = &metrics {
            tracing::info!("metrics are at {}://{}/metrics", scheme(&metrics_tls), metrics.local_addr()?);
        }
        tracing::info!("listening on {}://{}", scheme(&tls), listener.local_addr()?);
        crate::cli::log::set_verbosity(verbosity);
        let shutdown = server.shutdown_timeout.0;
        let timeouts = Timeouts { client: server.client_timeout.duration(), shutdown, ..Timeouts::default() };
        let page = coordinator.metrics_app();
        tokio::join!(
            serve_with(listener, tls, self.origins.allow(coordinator.into_app()), timeouts, stop.clone()),
            OptionFuture::from(metrics.map(|port| serve_with(port, metrics_tls, page, timeouts, stop))),
        );
        Ok(())
    }
}

impl ServerFlags {
    fn over(self, file: Server) -> Server {
        Server {
            secure_serving: self.secure_serving.unwrap_or(file.secure_serving),
            cert_path: self.cert_path.unwrap_or(file.cert_path),
            tls_min_version: self.tls_min_version.unwrap_or(file.tls_min_version),
            tls_cipher_suites: self.tls_cipher_suites.unwrap_or(file.tls_cipher_suites),
            metrics_port: self.metrics_port.unwrap_or(file.metrics_port),
            metrics_cert_dir: self.metrics_cert_dir.unwrap_or(file.metrics_cert_dir),
            ..file
        }
    }
}
