//! The way to the gateway, or to the render service.

use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode};
use kvloom_api::{STAGE_HEADER, sse};
use kvloom_disagg::{Address, Link, SendError};
use kvloom_net::lifeline::Lifeline;
use kvloom_net::{Dialer, ReplyTimeouts, TlsRootsError, Trust, Upstream};

use super::config::{Remote, Timeout};

#[derive(Clone)]
pub(super) struct Peer {
    upstream: Arc<Upstream>,
    /// Until a reply's headers, and for a silence in a reply that is not streamed.
    timeout: Timeout,
    /// For a silence in a streamed reply.
    stall_timeout: Timeout,
    stage: Option<&'static str>,
    /// Whether a 2xx other than 200 is an answer.
    relays: bool,
}

impl Peer {
    pub(super) fn new(remote: &Remote) -> Result<Self, TlsRootsError> {
        let trust = if remote.address.is_https() { Trust::SystemRoots } else { Trust::Nobody };
        let dialer = Dialer::idling(trust, remote.max_idle_conns_per_host, remote.idle_conn_timeout.get())?;
        let upstream = Arc::new(dialer.upstream(remote.address.clone()).with_timeouts(ReplyTimeouts::NONE));
        Ok(Self { upstream, timeout: remote.timeout, stall_timeout: remote.stall_timeout, stage: None, relays: false })
    }

    pub(super) fn for_stage(&self, stage: &'static str) -> Self {
        Self { stage: Some(stage), ..self.clone() }
    }

    pub(super) fn relaying(self) -> Self {
        Self { relays: true, ..self }
    }
}

impl Link for Peer {
    fn address(&self) -> Address {
        self.upstream.address()
    }

    fn send(&self, mut request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        if let Some(stage) = self.stage {
            request.headers_mut().insert(STAGE_HEADER, HeaderValue::from_static(stage));
        }
        Box::pin(async move {
            let reply = self.timeout.limit(self.upstream.send(request)).await;
            let reply = reply.ok_or_else(|| SendError::Failed("it timed out".into()))??;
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
}
