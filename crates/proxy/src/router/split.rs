//! Runs a request's prefill and decode legs through the KV connector, and names the peer to pull its prompt from.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;
use kvloom_disagg::{Address, Call, Failure, LegFailure, Link, SendError, Source, Unsplit};
use kvloom_fleet::body::{FirstToken, is_worth_retrying, watch};
use kvloom_fleet::refusal::refuse;
use kvloom_fleet::{Leg, Member, Route};
use kvloom_net::Upstream;
use kvloom_net::headers::SOURCE;
use kvloom_net::legs::Stage;
use kvloom_route::Role;
use parking_lot::Mutex;

use super::labels::{PREFILL_HEADER, label_miss};
use super::request::ClientRequest;
use crate::Gateway;

impl Gateway {
    /// The outcome of the decode leg, or a prefill worker's verdict on the request. `None` if the decode worker is to
    /// be sent the request as it is.
    pub(super) async fn split(&self, client: &ClientRequest, route: &mut Route) -> Option<Result<Response, SendError>> {
        let (whole, was_split) = (client.for_connector(), route.prefill.is_some());
        let (decoder, mut retries) =
            (route.decode.member.upstream.clone().for_stage(Stage::Decode), self.config.retries);
        while let Some((leg, whole)) = route.prefill.take().zip(whole.clone()) {
            let (member, placement) = (leg.member.clone(), leg.placement);
            let whole = Call { source: self.source(client, route.source.as_deref(), &member).await, ..whole };
            let link = PrefillLink { upstream: member.upstream.clone(), leg: Mutex::new(Some(leg)) };
            let mut response = match self.protocol.split(whole, Arc::new(link), decoder.clone()).await {
                Ok(response) => response,
                Err(Failure::Prefill(LegFailure::Refused(reply))) if !is_worth_retrying(reply.status()) => {
                    reply.map(Body::from)
                }
                Err(Failure::Prefill(failure)) => {
                    tracing::warn!("prefill worker {} {failure}", member.name());
                    let Some(fewer) = retries.checked_sub(1) else { break };
                    retries = fewer;
                    match route.retry(Role::Prefill, &[member.id]).await {
                        Ok(()) => continue,
                        Err(rejection) => {
                            route.decode.hide_from_live_page();
                            return Some(Ok(refuse(&self.fleet, client.api, &client.routing, rejection)));
                        }
                    }
                }
                Err(failure) => return Some(Err(decode_error(failure))),
            };
            if response.extensions().get::<Unsplit>().is_some() {
                label_miss(&mut response, route.decode.placement.miss);
            } else {
                response.headers_mut().insert(PREFILL_HEADER, member.header.clone());
                label_miss(&mut response, placement.miss);
                route.decode.prefilled_by(&member, placement);
            }
            return Some(Ok(response));
        }
        if was_split {
            route.decode.unsplit();
        }
        let (mut whole, holder) = (whole?, route.source.as_deref()?);
        let source = Some(self.source(client, Some(holder), &route.decode.member).await?);
        // A sidecar before the worker removes the source from the body, and obeys this header instead.
        holder.address.parse().iter().for_each(|address| SOURCE.set(&mut whole.headers, address));
        let mut sent = self.protocol.decode(Call { source, ..whole }, decoder).await.map_err(decode_error);
        sent.iter_mut().for_each(|response| label_miss(response, route.decode.placement.miss));
        Some(sent)
    }

    /// How `puller` can pull from `holder`, if it can.
    async fn source(&self, client: &ClientRequest, holder: Option<&Member>, puller: &Member) -> Option<Source> {
        let holder = holder.filter(|holder| holder.id != puller.id)?;
        if holder.serves_pulls() {
            return holder.pull_source(client.request.headers()).await;
        }
        self.protocol.p2p_source(&holder.upstream.address(), holder.upstream.rank(), self.fleet.has_had_prefill())
    }
}

fn decode_error(failure: Failure) -> SendError {
    match failure {
        Failure::Decode(error) => error,
        Failure::DecodeMalformed(cause) => SendError::Failed(cause),
        Failure::Prefill(failure) => SendError::Failed(failure.to_string()),
    }
}

/// The way to a prefill worker. Its first request is the prefill leg. A later one gives back a lease.
struct PrefillLink {
    upstream: Arc<Upstream>,
    leg: Mutex<Option<Leg>>,
}

impl Link for PrefillLink {
    fn address(&self) -> Address {
        self.upstream.address()
    }

    fn rank(&self) -> Option<usize> {
        self.upstream.rank()
    }

    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        let leg = self.leg.lock().take();
        Box::pin(async move {
            match leg {
                Some(leg) => {
                    watch(self.upstream.send_leg(Stage::Prefill, request).await, leg, FirstToken::WithReply).await
                }
                None => self.upstream.send(request).await,
            }
        })
    }

    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>> {
        self.upstream.send_to_port(port, request)
    }
}
