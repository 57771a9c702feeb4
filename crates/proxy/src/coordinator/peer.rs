//! The link to the gateway, or to the render service.

use std::io;
use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::header::VIA;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use kvloom_api::{STAGE_HEADERS, sse};
use kvloom_config::Time;
use kvloom_disagg::{Address, LeaseRelease, Link, SendError};
use kvloom_net::legs::Stage;
use kvloom_net::lifeline::Lifeline;
use kvloom_net::{Dialer, ReplyTimeouts, TlsRootsError, Trust, Upstream};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::config::{Remote, Spelled};
use super::metrics::{Calls, Metrics};
use super::steps::{CONDITIONAL_DECODE, DECODE, ENCODE, PREFILL};

/// What each leg adds to `Via`, so that one that the gateway sends back is known.
const VIA_MARK: &str = "1.1 kvloom-coordinator";

/// Whether a request is a coordinator's leg.
pub(super) fn is_leg(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(VIA).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|hop| hop.trim() == VIA_MARK)
}

/// The gateway, with a link for each step that sends legs.
pub(super) struct Gateway {
    pub probes: ServiceLink,
    pub encoders: ServiceLink,
    pub prefillers: ServiceLink,
    pub decoders: ServiceLink,
}

impl Gateway {
    pub(super) fn new(remote: &Remote, metrics: &Metrics) -> Result<Self, TlsRootsError> {
        let gateway = ServiceLink::new(remote, metrics.calls(DECODE))?;
        let link = |stage, step| ServiceLink {
            stage: Some(stage),
            relays: stage == Stage::Decode,
            calls: metrics.calls(step),
            ..gateway.clone()
        };
        Ok(Self {
            probes: link(Stage::Decode, CONDITIONAL_DECODE),
            encoders: link(Stage::Encode, ENCODE),
            prefillers: link(Stage::Prefill, PREFILL),
            decoders: link(Stage::Decode, DECODE),
        })
    }

    /// The links of one request. They carry the headers with these names from each good reply into its later legs.
    pub(super) fn carrying(&self, names: &[Spelled<HeaderName>]) -> Self {
        let carried = Arc::new(Mutex::new(names.iter().map(|name| (name.0.clone(), None)).collect()));
        let [probes, encoders, prefillers, decoders] = [&self.probes, &self.encoders, &self.prefillers, &self.decoders]
            .map(|link| ServiceLink { carried: Arc::clone(&carried), ..link.clone() });
        Self { probes, encoders, prefillers, decoders }
    }
}

#[derive(Clone)]
pub(super) struct ServiceLink {
    upstream: Arc<Upstream>,
    /// The longest wait for a reply's headers, and the longest silence in a reply that is not streamed.
    timeout: Time,
    /// The longest silence in a streamed reply.
    stall_timeout: Time,
    /// The stage that each request names in its headers.
    stage: Option<Stage>,
    /// Whether a 2xx status other than 200 is passed on. If not, it is a failure.
    relays: bool,
    calls: Calls,
    carried: Arc<Mutex<Carried>>,
}

/// The headers that go from replies into later requests, each with its latest value.
type Carried = Vec<(HeaderName, Option<HeaderValue>)>;

impl ServiceLink {
    pub(super) fn new(remote: &Remote, calls: Calls) -> Result<Self, TlsRootsError> {
        let trust = if remote.address.is_https() { Trust::SystemRoots } else { Trust::Nobody };
        let dialer = Dialer::idling(trust, remote.max_idle_conns_per_host, remote.idle_conn_timeout.positive())?;
        let upstream = Arc::new(dialer.upstream(remote.address.clone()).with_timeouts(ReplyTimeouts::NONE));
        Ok(Self {
            upstream,
            timeout: remote.timeout,
            stall_timeout: remote.stall_timeout,
            stage: None,
            relays: false,
            calls,
            carried: Arc::default(),
        })
    }

    fn label(&self, headers: &mut HeaderMap) {
        let Some(stage) = self.stage else { return };
        STAGE_HEADERS.into_iter().for_each(|name| _ = headers.insert(name, HeaderValue::from_static(stage.name())));
        headers.append(VIA, HeaderValue::from_static(VIA_MARK));
        for (name, value) in self.carried.lock().iter() {
            value.iter().for_each(|value| _ = headers.insert(name, value.clone()));
        }
    }

    fn note(&self, reply: &Response) {
        for (name, value) in self.carried.lock().iter_mut().filter(|_| reply.status().is_success()) {
            *value = reply.headers().get(&*name).cloned().or(value.take());
        }
    }
}

impl Link for ServiceLink {
    fn address(&self) -> Address {
        self.upstream.address()
    }

    fn send(&self, mut request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.label(request.headers_mut());
        Box::pin(async move {
            let timer = self.calls.start();
            let sent = match self.stage {
                Some(stage) => Box::pin(self.upstream.send_leg(stage, request)),
                None => Link::send(&*self.upstream, request),
            };
            let reply = tokio::time::timeout(self.timeout.duration(), sent).await;
            let reply = reply.map_err(|_| SendError::Failed("it timed out".into()))??;
            if reply.status().is_success() && reply.status() != StatusCode::OK && !self.relays {
                return Err(SendError::Failed(format!("its status is {}", reply.status())));
            }
            self.note(&reply);
            let reply = timer.until_end_of(reply);
            let mut silence = self.stall_timeout.duration();
            if !sse::is_stream(reply.headers()) {
                silence = silence.min(self.timeout.duration());
            }
            Lifeline::new()
                .hold(ReplyTimeouts { first_byte: silence, stall: silence }, false, async { Ok(reply) })
                .await
        })
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.upstream.send_to_port(port, request)
    }

    /// The gateway would give an HTTP request to any worker, so this goes straight to the lease's KV port.
    fn release(&self, lease: LeaseRelease) -> BoxFuture<'_, Result<Response, SendError>> {
        let release = async move {
            let address = lease.kv_address.ok_or_else(|| io::Error::other("the lease names no KV port"))?;
            let mut stream = TcpStream::connect(address).await?;
            stream.write_all(&lease.kv_opening).await?;
            // The worker greets, or closes, once it has taken the lease.
            stream.read(&mut [0]).await.map(|_| Response::default())
        };
        Box::pin(release.map_err(|error| SendError::Failed(error.to_string())))
    }
}
