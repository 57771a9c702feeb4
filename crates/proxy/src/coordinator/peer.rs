//! The link to the gateway, or to the render service.

use std::io;
use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode};
use kvloom_api::{ENCODE_STAGE, STAGE_HEADER, sse};
use kvloom_config::Time;
use kvloom_disagg::{Address, LeaseRelease, Link, SendError};
use kvloom_net::lifeline::Lifeline;
use kvloom_net::{Dialer, ReplyTimeouts, TlsRootsError, Trust, Upstream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::config::Remote;

/// The gateway, with a link for each stage.
pub(super) struct Gateway {
    pub encoders: ServiceLink,
    pub prefillers: Arc<ServiceLink>,
    pub decoders: ServiceLink,
}

impl Gateway {
    pub(super) fn new(remote: &Remote) -> Result<Self, TlsRootsError> {
        let gateway = ServiceLink::new(remote)?;
        let stage = |stage| ServiceLink { stage: Some(stage), ..gateway.clone() };
        let decoders = ServiceLink { relays: true, ..stage("decode") };
        Ok(Self { encoders: stage(ENCODE_STAGE), prefillers: Arc::new(stage("prefill")), decoders })
    }
}

#[derive(Clone)]
pub(super) struct ServiceLink {
    upstream: Arc<Upstream>,
    /// The longest wait for a reply's headers, and the longest silence in a reply that is not streamed.
    timeout: Time,
    /// The longest silence in a streamed reply.
    stall_timeout: Time,
    /// The `EPP-Profile` header of each request.
    stage: Option<&'static str>,
    /// Whether a 2xx status other than 200 is passed on. If not, it is a failure.
    relays: bool,
}

impl ServiceLink {
    pub(super) fn new(remote: &Remote) -> Result<Self, TlsRootsError> {
        let trust = if remote.address.is_https() { Trust::SystemRoots } else { Trust::Nobody };
        let dialer = Dialer::idling(trust, remote.max_idle_conns_per_host, remote.idle_conn_timeout.positive())?;
        let upstream = Arc::new(dialer.upstream(remote.address.clone()).with_timeouts(ReplyTimeouts::NONE));
        Ok(Self { upstream, timeout: remote.timeout, stall_timeout: remote.stall_timeout, stage: None, relays: false })
    }
}

impl Link for ServiceLink {
    fn address(&self) -> Address {
        self.upstream.address()
    }

    fn send(&self, mut request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        if let Some(stage) = self.stage {
            request.headers_mut().insert(STAGE_HEADER, HeaderValue::from_static(stage));
        }
        Box::pin(async move {
            let reply = tokio::time::timeout(self.timeout.duration(), self.upstream.send(request)).await;
            let reply = reply.map_err(|_| SendError::Failed("it timed out".into()))??;
            if reply.status().is_success() && reply.status() != StatusCode::OK && !self.relays {
                return Err(SendError::Failed(format!("its status is {}", reply.status())));
            }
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
