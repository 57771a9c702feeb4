//! The HTTP server of every command.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use kvloom_api::{BodyTimeout, LocalAddress};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use crate::ServerTls;
use crate::access::{self, ClientAddress, record_requests};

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

/// As [`serve`], over TLS if it is given. Requests go into the process's access log and traces, if it has them.
pub async fn serve_with(
    listener: TcpListener,
    tls: Option<ServerTls>,
    app: axum::Router,
    timeouts: Timeouts,
    stop: impl Future<Output = ()>,
) {
    let app = if access::is_on() { record_requests(app) } else { app };
    accept(listener, tls, timeouts, stop, move |stream, local, watcher| {
        connection(stream, local, watcher, app, timeouts)
    })
    .await;
}

/// A client's connection, past its TLS handshake if it has one.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Runs `serve` on each connection, in a task of its own, until `stop` resolves. It then closes the port, and waits a
/// while for the connections that `serve` has put under its `Watcher`.
pub async fn accept<F: Future<Output = ()> + Send>(
    mut listener: TcpListener,
    tls: Option<ServerTls>,
    timeouts: Timeouts,
    stop: impl Future<Output = ()>,
    serve: impl FnOnce(Stream, Option<LocalAddress>, Watcher) -> F + Clone + Send + 'static,
) {
    let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
    loop {
        // axum's `accept` rides out passing errors, such as having no file descriptor to spare.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        let (tls, serve, watcher) = (tls.clone(), serve.clone(), connections.watcher());
        tokio::spawn(async move {
            // A token should leave at once. This fails only on a dead socket, which the first read will notice.
            _ = stream.set_nodelay(true);
            let local = stream.local_addr().ok().map(|address| LocalAddress(address.ip().to_canonical()));
            let stream = match tls {
                None => Either::Left(stream),
                // Boxed, so that a plain connection does not carry the state of TLS.
                Some(ServerTls(acceptor)) => Either::Right(
                    Box::pin(timeout(timeouts.header_read, acceptor.accept(stream))).await.ok()?.ok()?.into(),
                ),
            };
            serve(stream, local, watcher).await;
            Some(())
        });
    }
    drop(listener);
    if timeout(timeouts.shutdown, connections.shutdown()).await.is_err() {
        tracing::warn!("cutting off the requests that are still running");
    }
}

/// hyper has one timeout for an idle connection and for slow headers. A proxy before us expects the first to be long.
#[derive(Clone, Copy)]
enum Phase {
    Headers(Instant),
    Serving,
    Idle(Instant),
}

/// The reply's body owns this, so the phase lasts until its last byte.
struct Serving(Arc<Mutex<Phase>>);

impl Drop for Serving {
    fn drop(&mut self) {
        *self.0.lock() = Phase::Idle(Instant::now());
    }
}

async fn connection(
    stream: Stream,
    local: Option<LocalAddress>,
    watcher: Watcher,
    app: axum::Router,
    timeouts: Timeouts,
) {
    let phase = Arc::new(Mutex::new(Phase::Headers(Instant::now())));
    let (reader_phase, watched_phase) = (phase.clone(), phase.clone());
    let client = access::is_on().then(|| client_address(&stream)).flatten();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(timeouts.client).filter(|&limit| limit != Duration::MAX));
    let stream = InspectReader::new(Box::pin(stream), move |read| {
        let mut phase = reader_phase.lock();
        if !read.is_empty() && matches!(*phase, Phase::Idle(_)) {
            *phase = Phase::Headers(Instant::now());
        }
    });
    let service = service_fn(move |mut request: http::Request<_>| {
        if let Some(local) = local {
            request.extensions_mut().insert(local);
        }
        if let Some(client) = client {
            request.extensions_mut().insert(client);
        }
        request.extensions_mut().insert(BodyTimeout(timeouts.client));
        *phase.lock() = Phase::Serving;
        let (serving, reply) = (Serving(phase.clone()), app.clone().oneshot(request));
        let hold = move |error| {
            let _held = &serving;
            error
        };
        async move { Ok::<_, Infallible>(reply.await?.map(|body| body.map_err(hold))) }
    });
    tokio::select! {
        _ = watcher.watch(http1::Builder::new().serve_connection(TokioIo::new(stream), service)) => {}
        () = overdue(&watched_phase, timeouts) => {}
    }
}

fn client_address(stream: &Stream) -> Option<ClientAddress> {
    let socket = match stream {
        Either::Left(socket) => socket,
        Either::Right(tls) => tls.get_ref().0,
    };
    socket.peer_addr().ok().map(|address| ClientAddress(address.ip().to_canonical()))
}

/// Resolves when a phase has lasted too long. It looks often enough to see each phase before its limit, so a request
/// sets no timer.
async fn overdue(phase: &Mutex<Phase>, Timeouts { header_read, idle, .. }: Timeouts) {
    loop {
        let left = match *phase.lock() {
            Phase::Headers(since) => header_read.saturating_sub(since.elapsed()),
            Phase::Serving => Duration::MAX,
            Phase::Idle(since) => idle.saturating_sub(since.elapsed()),
        };
        if left.is_zero() {
            return;
        }
        sleep(left.min(header_read).min(idle)).await;
    }
}
