//! The one seam through which a worker is reached, over the network or in this process.

use std::error::Error;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, Request};
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kvloom_api::pin_to_rank;
pub use kvloom_disagg::SendError;
use kvloom_disagg::{Address, Link};
use tower::ServiceExt;

use crate::connector::{Exhausted, RetryingConnector, causes};
use crate::lifeline::{Lifeline, ReplyTimeouts};
use crate::{BaseUrl, Trust};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A machine that has vanished sends no reset. Its connections fail after this silence and three more like it.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// vLLM closes a connection after five idle seconds. A request that raced that close could not be retried.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// A pool of connections, shared by the workers that are reached through it.
#[derive(Clone, Debug)]
pub struct Dialer(Box<Client<HttpsConnector<RetryingConnector>, Full<Bytes>>>);

/// A worker, and the way to it.
#[derive(Clone, Debug)]
pub struct Upstream {
    name: String,
    /// The data-parallel rank that every request is sent to.
    rank: Option<usize>,
    transport: Transport,
    /// Shared by its ranks.
    pub lifeline: Arc<Lifeline>,
    timeouts: ReplyTimeouts,
}

#[derive(Clone, Debug)]
enum Transport {
    Network { url: BaseUrl, dialer: Dialer },
    InProcess(axum::Router),
}

#[derive(Debug, thiserror::Error)]
#[error("cannot load the system's TLS root certificates")]
pub struct TlsRootsError(#[source] io::Error);

impl Dialer {
    pub fn new(trust: Trust, max_idle_per_host: usize) -> Result<Self, TlsRootsError> {
        Self::idling(trust, max_idle_per_host, Some(POOL_IDLE_TIMEOUT))
    }

    /// A dialer for a peer that is known to keep a connection open for `idle_timeout`.
    pub fn idling(
        trust: Trust,
        max_idle_per_host: usize,
        idle_timeout: Option<Duration>,
    ) -> Result<Self, TlsRootsError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        let tls = HttpsConnectorBuilder::new().with_tls_config(trust.client_config().map_err(TlsRootsError)?);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(idle_timeout)
            .pool_max_idle_per_host(max_idle_per_host)
            .build(tls.https_or_http().enable_http1().wrap_connector(RetryingConnector(tcp)));
        Ok(Self(Box::new(client)))
    }

    /// Cheap enough to call for each request.
    pub fn upstream(&self, url: BaseUrl) -> Upstream {
        Upstream::new(url.to_string(), Transport::Network { url, dialer: self.clone() })
    }

    async fn send(&self, url: &BaseUrl, mut request: Request<Bytes>) -> Result<Response, SendError> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        *request.uri_mut() = url.join(target).map_err(|error| SendError::Failed(error.to_string()))?;
        match self.0.request(request.map(Full::new)).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if causes(&error).any(|cause| cause.is::<Exhausted>()) => {
                Err(SendError::Exhausted(root_cause(&error)))
            }
            Err(error) if error.is_connect() => Err(SendError::Unreachable(root_cause(&error))),
            Err(error) => Err(SendError::Failed(root_cause(&error))),
        }
    }
}

impl Upstream {
    fn new(name: String, transport: Transport) -> Self {
        Self { name, rank: None, transport, lifeline: Lifeline::new(), timeouts: ReplyTimeouts::default() }
    }

    pub fn with_timeouts(self, timeouts: ReplyTimeouts) -> Self {
        Self { timeouts, ..self }
    }

    /// Workers named by their URLs.
    pub fn network(urls: &[BaseUrl]) -> Result<Vec<Self>, TlsRootsError> {
        let trust = if urls.iter().any(BaseUrl::is_https) { Trust::SystemRoots } else { Trust::Nobody };
        let dialer = Dialer::new(trust, usize::MAX)?;
        Ok(urls.iter().map(|url| dialer.upstream(url.clone())).collect())
    }

    /// A worker in this process, named `worker-NUMBER`. It needs no port.
    pub fn in_process(number: usize, app: axum::Router) -> Self {
        Self::new(format!("worker-{number}"), Transport::InProcess(app))
    }

    /// Invariant: printable ASCII without quotes or backslashes, fit for a header or a metric label.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name without the rank.
    pub fn worker(&self) -> &str {
        self.name.split('@').next().unwrap_or_default()
    }

    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    /// One of the worker's data-parallel ranks, named `NAME@RANK`.
    pub fn for_rank(&self, rank: usize) -> Self {
        Self { name: format!("{}@{rank}", self.worker()), rank: Some(rank), ..self.clone() }
    }

    pub fn url(&self) -> Option<&BaseUrl> {
        match &self.transport {
            Transport::Network { url, .. } => Some(url),
            Transport::InProcess(_) => None,
        }
    }

    /// Dropping the future, or the response's body, cancels the request.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response, SendError> {
        if let Some(rank) = self.rank {
            pin_to_rank(&mut request, rank);
        }
        let is_work = request.method() == Method::POST;
        // Pinned here, or each future that awaits it would have room for a copy.
        let exchange = pin!(async {
            match &self.transport {
                Transport::Network { url, dialer } => dialer.send(url, request).await,
                Transport::InProcess(app) => {
                    let Ok(response) = app.clone().oneshot(request.map(Full::new)).await;
                    Ok(response)
                }
            }
        });
        self.lifeline.hold(self.timeouts, is_work, exchange).await
    }
}

impl Link for Upstream {
    fn address(&self) -> Address {
        match &self.transport {
            Transport::Network { url, .. } => url.address(),
            Transport::InProcess(_) => Address { host: self.worker().to_owned(), port: None },
        }
    }

    fn rank(&self) -> Option<usize> {
        self.rank
    }

    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(Upstream::send(self, request))
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(async move {
            let Transport::Network { url, dialer } = &self.transport else {
                return Err(SendError::Unreachable("a worker in this process has no ports".to_owned()));
            };
            let url = format!("http://{}", url.address().with_port(port)).parse::<BaseUrl>();
            dialer.send(&url.map_err(|error| SendError::Unreachable(error.to_string()))?, request).await
        })
    }
}

/// The client's own message is only ever "client error (Connect)" or the like.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
