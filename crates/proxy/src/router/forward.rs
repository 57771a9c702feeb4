//! Getting a request answered: place it, send it, and try elsewhere while the client has seen nothing.

use std::pin::pin;

use axum::Extension;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http::StatusCode;
use kvloom_api::{ApiError, ApiType};
use kvloom_disagg::no_prefill_worker;
use kvloom_fleet::body::{FirstToken, is_worth_retrying, watch};
use kvloom_fleet::refusal::{Shed, error_response, exhausted, model_may_be_loading, refuse};
use kvloom_fleet::{Member, Route};
use kvloom_net::legs::{QUEUE_SPAN, Stage};
use kvloom_net::upstream::SendError;
use kvloom_route::{EndpointId, Rejection};
use kvloom_trace::Span;

use super::labels::{ENCODE_HEADER, label, label_miss};
use super::request::ClientRequest;
use crate::Gateway;

impl Gateway {
    /// The answer of the best worker that is none of `avoid`, or an error. Dropping the future, or the response's
    /// body, cancels the request.
    pub(super) async fn forward(&self, client: &mut ClientRequest, mut avoid: Vec<EndpointId>) -> Response {
        let (mut retries, mut last_failure, mut not_found, mut not_stored) = (self.config.retries, None, None, None);
        loop {
            let queued = Span::step(QUEUE_SPAN, client.request.headers());
            let placed = self.fleet.submit(client.routing.clone(), &avoid).await;
            drop(queued);
            let route = match placed {
                Ok(route) => route,
                Err(rejection) => {
                    let unserved = |not_found| model_may_be_loading(&self.fleet, client.api).unwrap_or(not_found);
                    let answer = last_failure.or(not_stored).or_else(|| not_found.map(unserved));
                    return answer.unwrap_or_else(|| refuse(&self.fleet, client.api, &client.routing, rejection));
                }
            };
            let member = route.decode.member.clone();
            let failure = match self.attempt(client, route).await {
                Ok(response) if response.extensions().get::<Shed>().is_some() => return response,
                // One worker's word is not the fleet's: those that have listed no models may yet serve this one.
                Ok(response) if let Some(model) = refused_model(client, &response, &member) => {
                    let members = self.fleet.members().into_iter().map(|(member, _)| member);
                    avoid.extend(members.filter(|other| other.lists(model) == Some(false)).map(|other| other.id));
                    not_found = Some(label(response, &member));
                    None
                }
                // The request may refer to a stored response whose worker the router never learned, or has forgotten.
                Ok(response)
                    if response.status() == StatusCode::NOT_FOUND && client.api == Some(ApiType::Responses) =>
                {
                    not_stored = Some(label(response, &member));
                    None
                }
                Ok(response) if !is_worth_retrying(response.status()) => return label(response, &member),
                Ok(response) => Some(label(response, &member)),
                // The worker saw nothing of the request and is now known to be down, so this try is free.
                Err(SendError::Unreachable(_)) => None,
                Err(SendError::Exhausted(cause)) => return exhausted(client.api, cause),
                Err(SendError::Failed(cause)) => {
                    let message = format!("Worker {} failed before it replied: {cause}.", member.name());
                    Some(error_response(client.api, ApiError::bad_gateway(message)))
                }
            };
            match failure {
                Some(failure) if retries == 0 => return failure,
                Some(failure) => (retries, last_failure) = (retries - 1, Some(failure)),
                None => {}
            }
            avoid.push(member.id);
        }
    }

    /// Runs the legs of one route, in order.
    async fn attempt(&self, client: &mut ClientRequest, mut route: Route) -> Result<Response, SendError> {
        if client.api.is_some() {
            route.decode.show_on_live_page(&client.routing.tenant);
        }
        client.notes.write(|notes| route.note_in(notes));
        // The early legs are boxed, so that requests without them do not carry their state.
        if !route.encode.is_empty()
            && let Err(rejection) = Box::pin(self.encode(client, &mut route)).await
        {
            route.decode.hide_from_live_page();
            return Ok(refuse(&self.fleet, client.api, &client.routing, rejection));
        }
        let has_peer = route.prefill.is_some() || route.source.is_some();
        let sent = if has_peer { Box::pin(self.split(client, &mut route)).await } else { None };
        if let Some(api) = client.api.filter(|_| sent.is_none() && self.needs_prefill(client)) {
            route.decode.hide_from_live_page();
            return Ok((Extension(Shed), no_prefill_worker(api)).into_response());
        }
        let Route { decode, mut eviction, reply_headers, .. } = route;
        let answer = pin!(async {
            let sent = match sent {
                Some(sent) => sent,
                None => {
                    decode.member.upstream.send_leg(Stage::Decode, client.request.clone()).await.map(|mut response| {
                        client.api.inspect(|_| label_miss(&mut response, decode.placement.miss));
                        response
                    })
                }
            };
            let is_stream = client.api.is_some() && client.routing.streamed;
            watch(sent, decode, if is_stream { FirstToken::InStream } else { FirstToken::Unseen }).await
        });
        let mut response = tokio::select! {
            biased;
            response = answer => response?,
            () = eviction.happens() => return Ok(refuse(&self.fleet, client.api, &client.routing, Rejection::Evicted)),
        };
        let added =
            reply_headers.into_iter().filter_map(|(name, value)| name.try_into().ok().zip(value.try_into().ok()));
        response.headers_mut().extend(added.chain(client.encoders.clone().map(|names| (ENCODE_HEADER, names))));
        if eviction.is_possible() && client.routing.streamed {
            // A stream that is cut short is resumed by failover, through flow control again.
            let evicted = async move { eviction.happens().await };
            response = response.map(|body| Body::from_stream(body.into_data_stream().take_until(evicted)));
        }
        Ok(response)
    }

    /// Whether a decode worker would refuse the request for coming with no prefill leg.
    fn needs_prefill(&self, client: &ClientRequest) -> bool {
        self.config.disagg.connector.needs_prefill() && self.fleet.has_had_prefill() && !client.routing.never_split
    }
}

/// The request's model, if a worker that does not list it has answered 404. On a route that not every worker has, a 404
/// from a worker that lists nothing is taken to be about the route.
fn refused_model<'a>(client: &'a ClientRequest, response: &Response, member: &Member) -> Option<&'a str> {
    let model = client.routing.model.as_deref().filter(|_| response.status() == StatusCode::NOT_FOUND)?;
    member.lists(model).map_or(client.api.is_some(), |lists| !lists).then_some(model)
}
