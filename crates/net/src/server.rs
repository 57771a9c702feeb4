//! The HTTP server of every command.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use kvloom_api::{BodyTimeout, LocalAddress};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use crate::ServerTls;

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long a connection may take over a TLS handshake or a request's headers.
    pub header_read: Duration,
    /// How long a connection may sit between requests.
    pub idle: Duration,
    /// How long a client may take over a request's body, or leave a reply unread. `Duration::MAX` is no limit.
    pub client: Duration,
    /// How long requests in flight may go on after the call to stop.
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            header_read: Duration::from_secs(30),
            idle: Duration::from_secs(300),
            client: Duration::from_secs(600),
            shutdown: Duration::from_secs(5),
        }
    }
}

/// Serves `app` until `stop` resolves, then closes the port and gives requests in flight a while to end.
pub async fn serve(listener: TcpListener, app: axum::Router, timeouts: Timeouts, stop: impl Future<Output = ()>) {
    serve_with(listener, None, app, timeouts, stop).await;
}

/// As [`serve`], over TLS if it is given.
pub async fn serve_with(
    mut listener: TcpListener,
    tls: Option<ServerTls>,
    app: axum::Router,
    timeouts: Timeouts,
    stop: impl Future<Output = ()>,
) {
    let connections = GracefulShutdown::new();
    let mut stop = pin!(stop);
    loop {
        // axum's `accept` rides out passing errors, such as having no file descriptor to spare.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        tokio::spawn(
            Connection { app: app.clone(), timeouts, watcher: connections.watcher() }.open(stream, tls.clone()),
        );
    }
    drop(listener);
    if timeout(timeouts.shutdown, connections.shutdown()).await.is_err() {
        tracing::warn!("cutting off the requests that are still running");
    }
}

struct Connection {
    app: axum::Router,
    timeouts: Timeouts,
    watcher: Watcher,
}

/// hyper has one timeout for an idle connection and for slow headers. A proxy before us expects the first to be long.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Headers,
    Serving,
    Idle,
}

/// The reply's body owns this, so the phase lasts until its last byte.
struct Serving(watch::Sender<Phase>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.send_replace(Phase::Idle);
    }
}

impl Connection {
    async fn open(self, stream: TcpStream, tls: Option<ServerTls>) {
        // A token should leave at once. This fails only on a dead socket, which the first read will notice.
        _ = stream.set_nodelay(true);
        let local = stream.local_addr().ok().map(|address| LocalAddress(address.ip().to_canonical()));
        let Some(ServerTls(acceptor)) = tls else { return self.serve(stream, local).await };
        // Boxed, so that a plain connection does not carry the state of TLS.
        Box::pin(async move {
            if let Ok(Ok(stream)) = timeout(self.timeouts.header_read, acceptor.accept(stream)).await {
                self.serve(stream, local).await;
            }
        })
        .await;
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, local: Option<LocalAddress>) {
        let (phase, phases) = watch::channel(Phase::Headers);
        let reader_phase = phase.clone();
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(self.timeouts.client).filter(|&limit| limit != Duration::MAX));
        let stream = InspectReader::new(Box::pin(stream), move |read| {
            if !read.is_empty() && *reader_phase.borrow() == Phase::Idle {
                reader_phase.send_replace(Phase::Headers);
            }
        });
        let service = service_fn(move |mut request: http::Request<_>| {
            if let Some(local) = local {
                request.extensions_mut().insert(local);
            }
            request.extensions_mut().insert(BodyTimeout(self.timeouts.client));
            phase.send_replace(Phase::Serving);
            let (serving, reply) = (Serving(phase.clone()), self.app.clone().oneshot(request));
            let hold = move |error| {
                let _held = &serving;
                error
            };
            async move { Ok::<_, Infallible>(reply.await?.map(|body| body.map_err(hold))) }
        });
        tokio::select! {
            _ = self.watcher.watch(http1::Builder::new().serve_connection(TokioIo::new(stream), service)) => {}
            () = overdue(phases, self.timeouts) => {}
        }
    }
}

/// Resolves when a phase has lasted too long.
async fn overdue(mut phases: watch::Receiver<Phase>, timeouts: Timeouts) {
    loop {
        let limit = match *phases.borrow_and_update() {
            Phase::Headers => timeouts.header_read,
            Phase::Serving => Duration::MAX,
            Phase::Idle => timeouts.idle,
        };
        if !matches!(timeout(limit, phases.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}
