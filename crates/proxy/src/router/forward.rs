//! Getting a request answered: place it, send it, and try elsewhere while the client has seen nothing.

use std::sync::Arc;

use axum::response::Response;
use http::{HeaderName, HeaderValue, StatusCode};
use kvloom_api::{ApiError, RANK_HEADER, WORKER_HEADER};
use kvloom_fleet::body::{FirstToken, is_workers_fault, watch};
use kvloom_fleet::fleet::Member;
use kvloom_fleet::ticket::Ticket;
use kvloom_net::headers;
use kvloom_net::upstream::SendError;
use kvloom_route::{EndpointId, Miss, Role};

use super::call::Call;
use super::refusal::{Shed, error_response, exhausted, model_may_be_loading, refuse};
use crate::Gateway;

/// Why the router expects a request's uncached tokens to be uncached.
pub const MISS_HEADER: HeaderName = HeaderName::from_static("x-kvloom-miss");

/// In the extensions of a worker's response.
#[derive(Clone, Debug)]
pub(super) struct Answerer(pub Arc<Member>);

impl Gateway {
    /// The answer of the best worker that is none of `avoid`, or an error. Dropping the future, or the response's
    /// body, cancels the request.
    pub(super) async fn forward(&self, call: &Call, mut avoid: Vec<EndpointId>) -> Response {
        let (mut retries, mut last_failure, mut not_found) = (self.config.retries, None, None);
        loop {
            let ticket = match self.fleet.place(&call.demand, Role::Decode, &avoid).await {
                Ok(ticket) => ticket,
                Err(refusal) => {
                    let unserved = |not_found| model_may_be_loading(&self.fleet, call.api).unwrap_or(not_found);
                    let answer = last_failure.or_else(|| not_found.map(unserved));
                    return answer.unwrap_or_else(|| refuse(&self.fleet, call.api, &call.demand, refusal));
                }
            };
            let member = ticket.member.clone();
            let failure = match self.attempt(call, ticket).await {
                Ok(response) if response.extensions().get::<Shed>().is_some() => return response,
                // One worker's word is not the fleet's: those that have listed no models may yet serve this one.
                Ok(response) if let Some(model) = refused_model(call, &response, &member) => {
                    let members = self.fleet.members().into_iter().map(|(member, _)| member);
                    avoid.extend(members.filter(|other| other.lists(model) == Some(false)).map(|other| other.id));
                    not_found = Some(label(response, &member));
                    None
                }
                Ok(response) if !is_worth_retrying(response.status()) => return label(response, &member),
                Ok(response) => Some(label(response, &member)),
                // The worker saw nothing of the request and is now known to be down, so this try is free.
                Err(SendError::Unreachable(_)) => None,
                Err(SendError::Exhausted(cause)) => return exhausted(call.api, cause),
                Err(SendError::Failed(cause)) => {
                    let message = format!("Worker {} failed before it replied: {cause}.", member.name());
                    Some(error_response(call.api, ApiError::bad_gateway(message)))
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

    async fn attempt(&self, call: &Call, mut ticket: Ticket) -> Result<Response, SendError> {
        if call.api.is_some() {
            ticket.begin_visit(call.demand.tenant);
        }
        let first_token =
            if call.api.is_some() && call.demand.streamed { FirstToken::InStream } else { FirstToken::Unseen };
        if ticket.placement.split {
            // Boxed, so that requests that are not split do not carry its state.
            match Box::pin(self.split(call, &mut ticket)).await {
                Some(sent) => return watch(sent, ticket, first_token).await,
                None => ticket.unsplit(),
            }
        }
        let mut sent = ticket.member.upstream.send(call.request.clone()).await;
        if let (Some(_), Ok(response)) = (call.api, &mut sent) {
            label_miss(response, ticket.placement.miss);
        }
        watch(sent, ticket, first_token).await
    }
}

/// The request's model, if a worker that does not list it has answered 404. On a route that not every worker has, a 404
/// from a worker that lists nothing is taken to be about the route.
fn refused_model<'a>(call: &'a Call, response: &Response, member: &Member) -> Option<&'a str> {
    let model = call.demand.model.as_deref().filter(|_| response.status() == StatusCode::NOT_FOUND)?;
    member.lists(model).map_or(call.api.is_some(), |lists| !lists).then_some(model)
}

pub(super) fn is_worth_retrying(status: StatusCode) -> bool {
    is_workers_fault(status) || status == StatusCode::TOO_MANY_REQUESTS
}

/// Makes a worker's response the router's.
pub(super) fn label(response: Response, member: &Arc<Member>) -> Response {
    let mut response = headers::for_client(response);
    response.extensions_mut().insert(Answerer(member.clone()));
    response.headers_mut().insert(WORKER_HEADER, member.header.clone());
    if let Some(rank) = member.upstream.rank() {
        response.headers_mut().insert(RANK_HEADER, HeaderValue::from(rank));
    }
    response
}

pub(super) fn label_miss(response: &mut Response, miss: Miss) {
    response.headers_mut().insert(MISS_HEADER, HeaderValue::from_static(miss.name()));
}
