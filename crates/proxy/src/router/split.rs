//! Drives the `disagg` protocols with a prefill worker of the router's choosing.

use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderName, Request};
use kvloom_disagg::{Address, Failure, Link, PrefillFailure, Prefiller, SendError, Unsplit};
use kvloom_fleet::body::{FirstToken, watch};
use kvloom_fleet::ticket::Ticket;
use kvloom_net::Upstream;
use kvloom_route::{Refusal, Role};

use super::call::Call;
use super::forward::{is_worth_retrying, label_miss};
use super::refusal::refuse;
use crate::Gateway;

/// Names the worker that computed the prompt, if that is not the one that answered.
pub const PREFILL_HEADER: HeaderName = HeaderName::from_static("x-kvloom-prefill");

impl Gateway {
    /// The outcome of the decode leg, or a prefill worker's verdict on the request. `None` if the request cannot be
    /// split after all.
    pub(super) async fn split(&self, call: &Call, decode: &mut Ticket) -> Option<Result<Response, SendError>> {
        let legs = kvloom_disagg::Call::new(call.api?, call.request.clone()).ok()?;
        let mut avoid = Vec::new();
        while self.protocol.can_split(&legs) && avoid.len() <= self.config.retries as usize {
            let prefill = match self.fleet.place(&call.demand, Role::Prefill, &avoid).await {
                Ok(ticket) => ticket,
                Err(full @ Refusal::QueueFull { .. }) => {
                    return Some(Ok(refuse(&self.fleet, call.api, &call.demand, full)));
                }
                Err(_) => break,
            };
            let (member, placement) = (prefill.member.clone(), prefill.placement);
            let link = PrefillLink { upstream: member.upstream.clone(), ticket: Mutex::new(Some(prefill)) };
            let prefiller = Prefiller::new(Arc::new(link));
            let mut response = match self.protocol.split(legs.clone(), prefiller, decode.member.upstream.clone()).await
            {
                Ok(response) => response,
                Err(Failure::Prefill(PrefillFailure::Refused(reply))) if !is_worth_retrying(reply.status()) => {
                    reply.map(Body::from)
                }
                Err(Failure::Prefill(failure)) => {
                    tracing::warn!("prefill worker {} {failure}", member.name());
                    avoid.push(member.id);
                    continue;
                }
                Err(Failure::DecodeUnreachable(cause)) => return Some(Err(SendError::Unreachable(cause))),
                Err(Failure::Exhausted(cause)) => return Some(Err(SendError::Exhausted(cause))),
                Err(Failure::DecodeBroken(cause) | Failure::DecodeMalformed(cause)) => {
                    return Some(Err(SendError::Failed(cause)));
                }
            };
            if response.extensions().get::<Unsplit>().is_some() {
                label_miss(&mut response, decode.placement.miss);
            } else {
                response.headers_mut().insert(PREFILL_HEADER, member.header.clone());
                label_miss(&mut response, placement.miss);
                decode.prefilled_by(&member, placement);
            }
            return Some(Ok(response));
        }
        None
    }
}

/// Its first request is the prefill leg, which is watched like any other. A later one gives back a lease.
struct PrefillLink {
    upstream: Arc<Upstream>,
    ticket: Mutex<Option<Ticket>>,
}

impl Link for PrefillLink {
    fn address(&self) -> Address {
        self.upstream.address()
    }

    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        let ticket = self.ticket.lock().unwrap_or_else(PoisonError::into_inner).take();
        Box::pin(async move {
            let sent = self.upstream.send(request).await;
            match ticket {
                Some(ticket) => watch(sent, ticket, FirstToken::WithReply).await,
                None => sent,
            }
        })
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.upstream.send_to_port(port, request)
    }
}
