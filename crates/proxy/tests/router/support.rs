//! Recording workers and a router, all on loopback ports of their own.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use kvloom_api::WORKER_HEADER;
use kvloom_fleet::{FleetConfig, WorkerSpec};
use kvloom_net::{Timeouts, Upstream, serve};
use kvloom_proxy::{Gateway, GatewayConfig};
use kvloom_route::Role;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
/// What a worker streams, cut in the middle of a line and of a character.
pub(crate) const CHUNKS: [&[u8]; 3] = [b"data: {\"a\":\"\xed", b"\x95\x9c\"}\r\n\r\nda", b"ta: [DONE]\n\n"];
/// The one token of a stream that then stalls.
pub(crate) const TOKEN: &[u8] = b"data: {\"choices\":[{\"text\":\"a\"}]}\n\n";
pub(crate) const DEATH: &str = "death";
pub(crate) const STALL: &str = "stall";
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) async fn eventually(what: &str, holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

pub(crate) struct Server {
    pub address: SocketAddr,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    pub(crate) async fn start(app: axum::Router, timeouts: Timeouts) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (stop, stopped) = oneshot::channel();
        Self { address, stop, task: tokio::spawn(serve(listener, app, timeouts, async { _ = stopped.await })) }
    }

    /// Asks at once; the handle resolves when the server has stopped.
    pub(crate) fn stop(self) -> JoinHandle<()> {
        drop(self.stop);
        self.task
    }

    pub(crate) async fn send(&self, mut request: Request<Body>) -> Response {
        *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse().unwrap();
        Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap().map(Body::new)
    }

    pub(crate) async fn get(&self, path: &str) -> Response {
        self.send(Request::get(path).body(Body::empty()).unwrap()).await
    }

    pub(crate) async fn post(&self, path: &str, body: impl Into<Body>) -> Response {
        self.send(Request::post(path).body(body.into()).unwrap()).await
    }

    /// Writes `bytes` on a new connection, and leaves it open.
    pub(crate) async fn open(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(bytes.as_bytes()).await.unwrap();
        stream
    }
}

pub(crate) async fn read_until_closed(mut stream: TcpStream) -> String {
    let mut text = String::new();
    tokio::time::timeout(PATIENCE, stream.read_to_string(&mut text)).await.unwrap().unwrap();
    text
}

pub(crate) async fn body_of(response: Response) -> Bytes {
    to_bytes(response.into_body(), usize::MAX).await.unwrap()
}

pub(crate) async fn json_of(response: Response) -> serde_json::Value {
    serde_json::from_slice(&body_of(response).await).unwrap()
}

/// Records each request, and acts on its query string: `stream`, `stall`, `stall-stream`, `trickle`, `crash` or `refuse`.
#[derive(Default)]
pub(crate) struct Worker {
    pub received: Mutex<Vec<Request<Bytes>>>,
    /// With 0, `/health` never answers.
    pub health_status: AtomicU16,
    pub health_checks: AtomicU16,
    /// With 0, it has no `/ready`.
    pub ready_status: AtomicU16,
    /// Streams for the next requests. The connection is cut at a chunk that is [`DEATH`], and stays silent from
    /// one that is [`STALL`].
    pub scripts: Mutex<VecDeque<Vec<String>>>,
    pub metrics: Mutex<String>,
    /// The body of its `/v1/models`.
    pub models: Mutex<String>,
    /// Whether it answers every request with 404.
    pub lacks_model: AtomicBool,
    /// Each stalled request holds a clone.
    stalled: Arc<()>,
}

impl Worker {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { health_status: 200.into(), ..Self::default() })
    }

    pub(crate) fn stalled(&self) -> usize {
        Arc::strong_count(&self.stalled) - 1
    }

    pub(crate) fn app(self: &Arc<Self>) -> axum::Router {
        axum::Router::new()
            .route("/health", get(health))
            .route("/ready", get(ready))
            .route("/metrics", get(async |State(worker): State<Arc<Self>>| worker.metrics.lock().unwrap().clone()))
            .route("/v1/models", get(async |State(worker): State<Arc<Self>>| worker.models.lock().unwrap().clone()))
            .fallback(answer)
            .with_state(self.clone())
    }
}

async fn health(State(worker): State<Arc<Worker>>) -> StatusCode {
    worker.health_checks.fetch_add(1, Relaxed);
    match worker.health_status.load(Relaxed) {
        0 => std::future::pending().await,
        status => StatusCode::from_u16(status).unwrap(),
    }
}

async fn ready(State(worker): State<Arc<Worker>>) -> StatusCode {
    StatusCode::from_u16(worker.ready_status.load(Relaxed)).unwrap_or(StatusCode::NOT_FOUND)
}

async fn answer(State(worker): State<Arc<Worker>>, request: Request<Body>) -> Response {
    let (head, body) = request.into_parts();
    let behaviour = head.uri.query().unwrap_or_default().to_owned();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    worker.received.lock().unwrap().push(Request::from_parts(head, body));
    if worker.lacks_model.load(Relaxed) {
        return StatusCode::NOT_FOUND.into_response();
    }
    if let Some(script) = worker.scripts.lock().unwrap().pop_front() {
        let chunks = stream::iter(script).then(async |chunk| {
            // Lets the server flush what came before.
            tokio::task::yield_now().await;
            if chunk == STALL {
                std::future::pending::<()>().await;
            }
            if chunk == DEATH { Err(DEATH) } else { Ok(chunk) }
        });
        return ([("content-type", "text/event-stream")], Body::from_stream(chunks)).into_response();
    }
    let chunks = stream::iter(CHUNKS).map(Ok::<_, Infallible>);
    let stall = |token: Arc<()>| async move {
        let _token = token;
        std::future::pending::<Result<&[u8], Infallible>>().await
    };
    match behaviour.as_str() {
        "stream" => Body::from_stream(chunks).into_response(),
        "stall" => stall(worker.stalled.clone()).await.into_response(),
        "stall-stream" => {
            Body::from_stream(stream::iter([Ok(TOKEN)]).chain(stream::once(stall(worker.stalled.clone()))))
                .into_response()
        }
        "trickle" => {
            let tick = async |()| tokio::time::sleep(Duration::from_millis(5)).await;
            Body::from_stream(stream::repeat(()).then(tick).map(|()| Ok::<_, Infallible>("."))).into_response()
        }
        "crash" => std::panic::resume_unwind(Box::new(())),
        "refuse" => (StatusCode::BAD_REQUEST, "the worker's own words").into_response(),
        _ => ([("x-custom", "kept"), ("keep-alive", "timeout=5")], "ok").into_response(),
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Network,
    InProcess,
}

pub(crate) const TRANSPORTS: [Transport; 2] = [Transport::Network, Transport::InProcess];

pub(crate) struct Fleet {
    pub router: Server,
    pub workers: Vec<Arc<Worker>>,
    /// Empty if the workers are in process.
    pub servers: Vec<Server>,
    pub names: Vec<String>,
    pub app: axum::Router,
}

pub(crate) fn quick_checks() -> GatewayConfig {
    GatewayConfig {
        fleet: FleetConfig { health_interval: Duration::from_millis(5), ..FleetConfig::default() },
        ..GatewayConfig::default()
    }
}

impl Fleet {
    pub(crate) async fn new(size: usize) -> Self {
        Self::with(Transport::Network, size, GatewayConfig::default()).await
    }

    pub(crate) async fn with(transport: Transport, size: usize, config: GatewayConfig) -> Self {
        let workers: Vec<_> = (0..size).map(|_| Worker::new()).collect();
        let (mut servers, mut upstreams) = (Vec::new(), Vec::new());
        for (number, worker) in workers.iter().enumerate() {
            match transport {
                Transport::InProcess => upstreams.push(Upstream::in_process(number, worker.app())),
                Transport::Network => {
                    let server = Server::start(worker.app(), Timeouts::default()).await;
                    upstreams
                        .extend(Upstream::network(&[format!("http://{}", server.address).parse().unwrap()]).unwrap());
                    servers.push(server);
                }
            }
        }
        let names = upstreams.iter().map(|upstream| upstream.name().to_owned()).collect();
        let specs = upstreams.into_iter().map(|upstream| WorkerSpec { upstream, role: Role::Decode, cache: None });
        let app = Gateway::start(config, specs.collect()).await.unwrap().into_app(Registry::default());
        Self { router: Server::start(app.clone(), Timeouts::default()).await, workers, servers, names, app }
    }

    /// The number of the worker that answers.
    pub(crate) async fn worker_for(&self, path: &str, body: &str) -> usize {
        let response = self.router.post(path, body.to_owned()).await;
        assert_eq!(response.status(), 200);
        let number = self.names.iter().position(|name| response.headers()[WORKER_HEADER] == name).unwrap();
        body_of(response).await;
        number
    }

    /// Resolves once the router has read what each worker's pages say now.
    pub(crate) async fn refresh(&self) {
        self.workers.iter().for_each(|worker| worker.health_checks.store(0, Relaxed));
        eventually("two checks have begun", || {
            self.workers.iter().all(|worker| worker.health_checks.load(Relaxed) > 1)
        })
        .await;
    }

    /// The value of `kvloom_router_NAME` for one worker.
    pub(crate) fn metric(&self, name: &str, worker: usize) -> u64 {
        self.series(&format!("{name}{{worker=\"{}\"}}", self.names[worker]))
    }

    /// `series` is a name with its labels, less `kvloom_router_`.
    pub(crate) fn series(&self, series: &str) -> u64 {
        let scrape = async {
            let request = http::Request::get("/metrics").body(axum::body::Body::empty()).unwrap();
            let response = tower::ServiceExt::oneshot(self.app.clone(), request).await.unwrap();
            axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap()
        };
        let page = String::from_utf8(futures_util::FutureExt::now_or_never(scrape).unwrap().into()).unwrap();
        let series = format!("kvloom_router_{series} ");
        page.lines().find_map(|line| line.strip_prefix(&series)).expect(&page).parse().unwrap()
    }
}
