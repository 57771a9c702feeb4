//! The HTTP server of every command.

use std::pin::pin;
use std::time::Duration;

use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long a connection may take over a request's headers, or sit idle before them.
    pub header_read: Duration,
    /// How long requests in flight may go on after the call to stop.
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { header_read: Duration::from_secs(30), shutdown: Duration::from_secs(5) }
    }
}

/// Serves `app` until `stop` resolves, then closes the port and gives requests in flight a while to end.
pub async fn serve(mut listener: TcpListener, app: axum::Router, timeouts: Timeouts, stop: impl Future<Output = ()>) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeouts.header_read);
    let connections = GracefulShutdown::new();
    let mut stop = pin!(stop);
    loop {
        // axum's `accept` rides out passing errors, such as having no file descriptor to spare.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        // A token should leave at once. This fails only on a dead socket, which the first read will notice.
        _ = stream.set_nodelay(true);
        let service = TowerToHyperService::new(app.clone());
        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    if tokio::time::timeout(timeouts.shutdown, connections.shutdown()).await.is_err() {
        tracing::warn!("cutting off the requests that are still running");
    }
}
