//! A worker that hands each request to the test, which decides when and how it is answered.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use kvloom_net::{ServerTls, Timeouts, serve_with};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

/// Fails the test where it would otherwise hang.
pub(crate) async fn soon<T>(step: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), step).await.expect("the step ends")
}

pub(crate) async fn free_port() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

/// Serves until the test ends.
pub(crate) fn host(listener: TcpListener, tls: Option<ServerTls>, app: axum::Router) -> SocketAddr {
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve_with(listener, tls, app, Timeouts::default(), std::future::pending()));
    address
}

pub(crate) struct Worker {
    pub address: SocketAddr,
    legs: mpsc::UnboundedReceiver<Leg>,
}

impl Worker {
    pub(crate) async fn start() -> Self {
        Self::on(free_port().await, None)
    }

    /// It is its own Mooncake bootstrap server, and names its engine `engine-N` when asked for the Nth time.
    pub(crate) fn on(listener: TcpListener, tls: Option<ServerTls>) -> Self {
        let (arrivals, legs) = mpsc::unbounded_channel();
        let record = async move |request: Request| {
            let (head, body) = request.into_parts();
            let (reply, replied) = oneshot::channel();
            _ = arrivals.send(Leg { head, body: to_bytes(body, usize::MAX).await.unwrap(), reply });
            replied.await.unwrap_or_else(|_| std::panic::resume_unwind(Box::new(())))
        };
        let queries = Arc::new(AtomicU32::new(1));
        let query =
            async move || Json(json!({"3": {"engine_id": format!("engine-{}", queries.fetch_add(1, Relaxed))}}));
        let app = axum::Router::new()
            .route("/health", get(async || ()))
            .route("/metrics", get(async || "worker_metrics 1\n"))
            .route("/v1/models", get(async || Json(json!({"data": []}))))
            .route("/query", get(query))
            .fallback(record);
        Self { address: host(listener, tls, app), legs }
    }

    pub(crate) async fn next(&mut self) -> Leg {
        soon(self.legs.recv()).await.unwrap()
    }

    pub(crate) fn is_uncalled(&self) -> bool {
        self.legs.is_empty()
    }
}

/// A request that awaits its answer. Dropping it cuts the connection, as a crash would.
pub(crate) struct Leg {
    pub head: Parts,
    pub body: Bytes,
    reply: oneshot::Sender<Response>,
}

impl Leg {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub(crate) fn params(&self) -> Value {
        self.json()["kv_transfer_params"].take()
    }

    pub(crate) fn header(&self, name: &str) -> Vec<String> {
        self.head.headers.get_all(name).iter().map(|value| value.to_str().unwrap().to_owned()).collect()
    }

    pub(crate) fn respond(self, response: impl IntoResponse) {
        _ = self.reply.send(response.into_response());
    }

    pub(crate) fn answer(self, reply: Value) {
        self.respond(Json(reply));
    }

    pub(crate) fn refuse(self, status: u16) {
        self.respond((StatusCode::from_u16(status).unwrap(), [("x-reason", "own")], "the worker's own words"));
    }

    /// Sends the headers of a stream of events, which ends when the `Feed` is dropped.
    pub(crate) fn stream(self) -> Feed {
        let (feed, mut chunks) = mpsc::unbounded_channel();
        let body = Body::from_stream(stream::poll_fn(move |context| chunks.poll_recv(context)));
        self.respond(([(CONTENT_TYPE, "text/event-stream")], body));
        Feed(feed)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        !self.reply.is_closed()
    }

    /// Waits until the proxy hangs up.
    pub(crate) async fn cancelled(mut self) {
        soon(self.reply.closed()).await;
    }
}

pub(crate) struct Feed(mpsc::UnboundedSender<io::Result<Bytes>>);

impl Feed {
    pub(crate) fn send(self, chunk: impl AsRef<[u8]>) -> Self {
        _ = self.0.send(Ok(Bytes::copy_from_slice(chunk.as_ref())));
        self
    }

    pub(crate) fn event(self, data: Value) -> Self {
        self.send(format!("data: {data}\n\n"))
    }

    pub(crate) fn crash(self) {
        _ = self.0.send(Err(io::ErrorKind::BrokenPipe.into()));
    }

    pub(crate) async fn cancelled(self) {
        soon(self.0.closed()).await;
    }
}
