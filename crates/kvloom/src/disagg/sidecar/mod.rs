//! `kvloom sidecar`.

mod flags;
mod settings;

use std::time::Duration;

use anyhow::Context;
use clap::{Args, FromArgMatches};
use futures_util::FutureExt;
use futures_util::future::join_all;
use kvloom_fleet::Cluster;
use kvloom_fleet::discovery::watch_cluster;
use kvloom_net::{Timeouts, serve_with};
use kvloom_proxy::Sidecar;

pub(crate) use self::flags::Flags;
use self::settings::Settings;
use crate::cli::listen::{bind, stop_signal};
use crate::cli::telemetry::trace_by_environment;
use crate::cli::tls::scheme;

const DRAIN: Duration = Duration::from_secs(60);

/// What a configuration file comes to, with no flags.
pub(crate) fn check(text: &str) -> anyhow::Result<String> {
    let no_flags = Flags::augment_args(clap::Command::new("sidecar")).try_get_matches_from(["sidecar"])?;
    let settings = Settings::resolve(Flags::from_arg_matches(&no_flags)?, Some(text), |name| std::env::var(name).ok())?;
    Ok(format!("{settings:#?}"))
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let read =
        |path: &String| crate::cli::yaml::read_text(path.as_ref()).with_context(|| format!("cannot read {path}"));
    let file = flags.configuration_file.as_ref().filter(|path| !path.is_empty()).map(read).transpose()?;
    let Settings {
        mut sidecar,
        host,
        serving,
        metrics_serving,
        tls_policy,
        client_timeout,
        metrics,
        allowlist,
        tracing,
    } = Settings::resolve(flags, file.as_deref(), |name| std::env::var(name).ok())?;
    trace_by_environment(tracing, "sidecar")?;
    let (tls, metrics_tls) = (serving.open(&tls_policy)?, metrics_serving.open(&tls_policy)?);

    if let Some(query) = allowlist {
        sidecar.pool = Some(watch_cluster(&Cluster::find(None)?, query));
    }

    let mut listeners = Vec::new();
    for rank in 0..sidecar.ranks {
        listeners.push(bind(host.as_deref(), sidecar.port + rank).await?);
    }
    sidecar.port = listeners[0].local_addr()?.port();
    let apps = Sidecar::start(sidecar).await?;

    let stop = stop_signal()?.shared();
    let timeouts = Timeouts { client: client_timeout, shutdown: DRAIN, ..Timeouts::default() };
    let mut servers = Vec::new();
    if let Some((host, port)) = metrics {
        let listener = bind(host.as_deref(), port).await?;
        tracing::info!("metrics are at {}://{}/metrics", scheme(&metrics_tls), listener.local_addr()?);
        servers.push(serve_with(listener, metrics_tls, apps.metrics, timeouts, stop.clone()));
    }
    for (listener, app) in listeners.into_iter().zip(apps.ranks) {
        tracing::info!("listening on {}://{}", scheme(&tls), listener.local_addr()?);
        servers.push(serve_with(listener, tls.clone(), app, timeouts, stop.clone()));
    }
    join_all(servers).await;
    Ok(())
}
