//! One inference request, from HTTP to HTTP, whatever its API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use kvloom_api::{ApiError, ApiType, Header, LocalAddress, Reply, StreamEvent};

use crate::State;
use crate::exchange::{self, GivenId, json_response};
use crate::generate::{Arrival, Job};
use crate::kv::{self, Offer, Source};
use crate::plan::Plan;

/// A reply up to this long is written in about a millisecond.
const INLINE_REPLY_TOKENS: usize = 256;

pub(crate) async fn handle(state: Arc<State>, api: ApiType, request: Request) -> Response {
    let id = GivenId::of(&request);
    let response = respond(state, api, &id, request).await;
    id.echo(response.unwrap_or_else(|error| api.error_response(error)))
}

async fn respond(state: Arc<State>, api: ApiType, id: &GivenId, request: Request) -> Result<Response, ApiError> {
    let reached_at = request.extensions().get().map(|LocalAddress(address)| *address);
    let body = exchange::body(&state, request).await?;
    let arrival = Arrival { time: Instant::now(), reached_at };
    let prepare = move |state: &State, body: &[u8]| {
        let (request, reply) = api.parse(body)?;
        let source = Offer::of(&request).map(Source::new);
        Ok((Plan::new(state, request)?, reply, source))
    };
    let (plan, reply, source) = exchange::digest(state.clone(), body, prepare).await?;
    let (header, streamed) = (id.header(&state, &plan.request), plan.request.stream);
    let runs = kv::gather(&state, &plan, source).await;
    let job = if runs { Job::start(&state, plan, arrival)? } else { Job::declined(plan) };
    if streamed { Ok(stream_reply(job, reply, header)) } else { whole_reply(job, reply, header).await }
}

async fn whole_reply(job: Job, reply: Box<dyn Reply>, header: Header) -> Result<Response, ApiError> {
    let generated = job.collect().await?;
    let prompts = generated.choices.iter().filter_map(|choice| choice.prompt.as_ref());
    let tokens = generated.usage.completion_tokens + prompts.map(|prompt| prompt.logprobs.len()).sum::<usize>();
    exchange::run(tokens > INLINE_REPLY_TOKENS, move || reply.whole(&header, &generated)).await.map(json_response)
}

/// The body owns the job, so a client that hangs up stops it.
fn stream_reply(job: Job, reply: Box<dyn Reply>, header: Header) -> Response {
    let batches = stream::unfold(Some((job, reply, header)), async |open| {
        let (mut job, mut reply, header) = open?;
        Some(match job.next().await {
            Ok(Some(output)) => (reply.chunks(&header, output), Some((job, reply, header))),
            Ok(None) => (reply.close(&header, Ok(job.usage())), None),
            Err(error) => (reply.close(&header, Err(error)), None),
        })
    });
    Sse::new(batches.flat_map(stream::iter).map(server_sent)).into_response()
}

fn server_sent(StreamEvent { name, data }: StreamEvent) -> Result<Event, Infallible> {
    Ok(name.map_or_else(Event::default, |name| Event::default().event(name)).data(data))
}
