//! The one seam through which a worker is reached, over the network or in this process.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::crypto::aws_lc_rs;
use rustls::{ClientConfig, RootCertStore};
use tower::ServiceExt;

use crate::BaseUrl;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// vLLM closes a connection after five idle seconds. A request that raced that close could not be retried.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type PooledClient = Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// A worker, and the way to it.
#[derive(Debug)]
pub struct Upstream {
    name: String,
    transport: Transport,
}

#[derive(Debug)]
enum Transport {
    Network { url: BaseUrl, client: Box<PooledClient> },
    InProcess(axum::Router),
}

#[derive(Debug, thiserror::Error)]
#[error("cannot load the system's TLS root certificates")]
pub struct TlsRootsError(#[source] io::Error);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// The worker saw nothing of the request, so another may take it.
    #[error("{0}")]
    Unreachable(String),
    /// The worker may have acted on the request.
    #[error("{0}")]
    Failed(String),
}

impl Upstream {
    /// Workers named by their URLs. Root certificates are slow to load, so only an `https` URL loads them.
    pub fn network(urls: &[BaseUrl]) -> Result<Vec<Self>, TlsRootsError> {
        let client = pooled_client(urls.iter().any(BaseUrl::is_https))?;
        let upstream = |url: &BaseUrl| Self {
            name: url.to_string(),
            transport: Transport::Network { url: url.clone(), client: Box::new(client.clone()) },
        };
        Ok(urls.iter().map(upstream).collect())
    }

    /// A worker in this process, named `worker-NUMBER`. It needs no port.
    pub fn in_process(number: usize, app: axum::Router) -> Self {
        Self { name: format!("worker-{number}"), transport: Transport::InProcess(app) }
    }

    /// Invariant: printable ASCII without quotes or backslashes, fit for a header or a metric label.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Dropping the future, or the response's body, cancels the request.
    pub(crate) async fn send(&self, request: Request<Bytes>) -> Result<Response, SendError> {
        let mut request = request.map(Full::new);
        match &self.transport {
            Transport::Network { url, client } => {
                let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
                *request.uri_mut() = url.join(target).map_err(|error| SendError::Failed(error.to_string()))?;
                match client.request(request).await {
                    Ok(response) => Ok(response.map(Body::new)),
                    Err(error) if error.is_connect() => Err(SendError::Unreachable(root_cause(&error))),
                    Err(error) => Err(SendError::Failed(root_cause(&error))),
                }
            }
            Transport::InProcess(app) => {
                let Ok(response) = app.clone().oneshot(request).await;
                Ok(response)
            }
        }
    }
}

fn pooled_client(with_roots: bool) -> Result<PooledClient, TlsRootsError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let tls = HttpsConnectorBuilder::new().with_tls_config(tls_config(with_roots).map_err(TlsRootsError)?);
    Ok(Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .build(tls.https_or_http().enable_http1().wrap_connector(tcp)))
}

fn tls_config(with_roots: bool) -> io::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let builder =
        if with_roots { builder.with_native_roots()? } else { builder.with_root_certificates(RootCertStore::empty()) };
    Ok(builder.with_no_client_auth())
}

/// The client's own message is only ever "client error (Connect)" or the like.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
