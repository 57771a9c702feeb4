//! The flags that every server has for its logs and traces, and what it does on SIGHUP.

use std::path::PathBuf;

use anyhow::Context;
use kvloom_net::access::AccessLog;
use kvloom_trace::Collector;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::log;

/// A command that serves requests, and the flags that all such commands share.
#[derive(clap::Args)]
pub(crate) struct Server<C: clap::Args> {
    #[command(flatten)]
    command: C,
    #[command(flatten)]
    telemetry: TelemetryFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logs and traces")]
struct TelemetryFlags {
    /// Append a line of JSON for each request to this file; `-` is standard output. SIGHUP reopens the file
    #[arg(long, value_name = "FILE")]
    access_log: Option<PathBuf>,
    /// The format of the log on standard error
    #[arg(id = log::FORMAT_FLAG, long = "log-format", value_name = "FORMAT", env = "KVLOOM_LOG_FORMAT")]
    #[arg(value_enum, default_value_t)]
    _log_format: log::Format,
    /// Send OpenTelemetry traces to this OTLP receiver: http://HOST:4318/v1/traces, or grpc://HOST:4317
    #[arg(long, value_name = "URL")]
    otlp_traces_endpoint: Option<Collector>,
}

impl<C: clap::Args> Server<C> {
    /// Runs the command, whose spans are those of the service `kvloom-NAME`.
    pub(crate) async fn run(self, name: &str, run: impl AsyncFnOnce(C) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let TelemetryFlags { access_log, otlp_traces_endpoint, .. } = self.telemetry;
        // From here on SIGHUP no longer ends the process, even while a model loads.
        let mut hangups = signal(SignalKind::hangup())?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                AccessLog::get().inspect(|log| log.reopen());
            }
        });
        if let Some(path) = access_log {
            AccessLog::start(&path).with_context(|| format!("cannot open the access log {}", path.display()))?;
        }
        otlp_traces_endpoint.map(|collector| export_traces(&collector, name)).transpose()?;
        let outcome = run(self.command).await;
        let flush = || {
            AccessLog::get().inspect(|log| log.flush());
            kvloom_trace::flush();
        };
        tokio::task::spawn_blocking(flush).await?;
        outcome
    }
}

fn export_traces(collector: &Collector, command: &str) -> anyhow::Result<()> {
    Ok(kvloom_trace::export_to(collector, &format!("kvloom-{command}"))?)
}

/// Obeys llm-d's `--tracing`, which sends spans where the `OTEL_*` variables say. `--otlp-traces-endpoint` wins over it.
pub(crate) fn trace_by_environment(tracing: Option<bool>, command: &str) -> anyhow::Result<()> {
    if tracing != Some(true) || kvloom_trace::is_on() {
        return Ok(());
    }
    let Some(collector) = Collector::from_env()? else {
        tracing::warn!("--tracing exports nothing without OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_TRACES_EXPORTER=otlp");
        return Ok(());
    };
    export_traces(&collector, command)
}
