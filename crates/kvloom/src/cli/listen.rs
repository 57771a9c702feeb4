//! The port of `serve`, `engine` and `route`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use kvloom_api::limits;
use kvloom_net::{ServerTls, Timeouts};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::cli::origins::OriginsFlag;
use crate::cli::values::time_limit;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(crate) struct ListenFlags {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub(crate) host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The largest request body to accept. A larger one gets 413
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(limits::BODY_BYTES as u64))]
    max_body_size: ByteSize,
    /// The most memory that all request bodies in flight may take; more get 503. It is at least --max-body-size
    /// [default: a router's --max-queue-bytes, or 512MiB]
    #[arg(long, value_name = "SIZE")]
    max_total_body_size: Option<ByteSize>,
    /// How long a client may take to send a body, or leave a reply unread; 0 is no limit [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    client_timeout: Option<Duration>,
    /// Serve HTTPS, with the tls.crt and tls.key in this folder. They may be replaced while the server runs
    #[arg(long, value_name = "FOLDER")]
    cert_path: Option<PathBuf>,
    #[command(flatten)]
    origins: OriginsFlag,
    /// How long requests in flight, and an engine's handover of its cache, may go on after SIGTERM or SIGINT
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    shutdown_timeout: u32,
}

impl ListenFlags {
    pub(crate) fn max_body_size(&self) -> usize {
        self.max_body_size.as_u64().try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn max_total_body_size(&self) -> usize {
        self.max_total_body_size.map_or(limits::TOTAL_BODY_BYTES, |size| size.as_u64().try_into().unwrap_or(usize::MAX))
    }

    /// Sets `--max-total-body-size`, unless it was given.
    pub(crate) fn default_total_body_size(&mut self, size: ByteSize) {
        self.max_total_body_size.get_or_insert(size);
    }

    /// Serves what `start` builds, until a signal to stop. The port is taken first, so that a busy one is reported
    /// before anything slow has happened.
    pub(crate) async fn serve(&self, start: impl Future<Output = anyhow::Result<axum::Router>>) -> anyhow::Result<()> {
        self.serve_then(async { Ok((start.await?, async {})) }).await
    }

    /// As [`Self::serve`]. The future that `start` gives with the app runs after the signal, while the port stays open.
    /// It and the requests in flight share the shutdown timeout.
    pub(crate) async fn serve_then(
        &self,
        start: impl Future<Output = anyhow::Result<(axum::Router, impl Future<Output = ()>)>>,
    ) -> anyhow::Result<()> {
        let Self { host, port, .. } = self;
        let listener = TcpListener::bind((host.as_str(), *port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port} of {host}"))?;
        let tls = self.cert_path.as_deref().map(ServerTls::from_folder).transpose()?;
        let (app, last_work) = start.await?;
        let (signal, signalled) = (stop_signal()?, Notify::new());
        tracing::info!("listening on {}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
        let client = self.client_timeout.unwrap_or(Timeouts::default().client);
        let timeouts =
            Timeouts { client, shutdown: Duration::from_secs(self.shutdown_timeout.into()), ..Timeouts::default() };
        let stop = async {
            signal.await;
            signalled.notify_one();
            last_work.await;
        };
        let deadline = async {
            signalled.notified().await;
            tokio::time::sleep(timeouts.shutdown).await;
        };
        tokio::select! {
            biased;
            () = kvloom_net::serve_with(listener, tls, self.origins.allow(app), timeouts, stop) => {}
            () = deadline => tracing::warn!("cutting off the requests that are still running"),
        }
        Ok(())
    }
}

/// Resolves at the first SIGINT or SIGTERM.
pub(crate) fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// No host means every interface. The IPv6 wildcard takes IPv4 too, but not every machine has IPv6.
pub(crate) async fn bind(host: Option<&str>, port: u16) -> anyhow::Result<TcpListener> {
    let everywhere: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    let listener = match host {
        Some(host) => TcpListener::bind((host, port)).await,
        None => TcpListener::bind(&everywhere[..]).await,
    };
    listener.with_context(|| format!("cannot listen on port {port} of {}", host.unwrap_or("this machine")))
}
