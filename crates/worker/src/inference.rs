//! One inference request, from HTTP to HTTP, whatever its API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use kvloom_api::{ApiError, ApiType, Header, LocalAddress, Prompt, RANK_HEADER, Reply, StreamEvent};
use kvloom_route::PromptKind;

use crate::State;
use crate::exchange::{self, GivenId, json_response};
use crate::generate::{Arrival, Job};
use crate::kv::{self, Offer, Source};
use crate::plan::Plan;
use crate::ranks::Ranks;

/// A reply up to this long is written in about a millisecond.
const INLINE_REPLY_TOKENS: usize = 256;

pub(crate) async fn handle(ranks: Arc<Ranks>, api: ApiType, request: Request) -> Response {
    let id = GivenId::of(&request);
    let response = respond(ranks, api, &id, request).await;
    id.echo(response.unwrap_or_else(|error| api.error_response(error)))
}

async fn respond(ranks: Arc<Ranks>, api: ApiType, id: &GivenId, mut request: Request) -> Result<Response, ApiError> {
    let reached_at = request.extensions().get().map(|LocalAddress(address)| *address);
    let (first, headers) = (ranks.states[0].clone(), std::mem::take(request.headers_mut()));
    let body = exchange::body(&first, request).await?;
    let arrival = Arrival { time: Instant::now(), reached_at };
    let prepare = move |state: &State, body: &[u8]| {
        let (request, reply) = api.parse(body)?;
        let source = Offer::of(&request).map(Source::new);
        let is_chat = matches!(request.prompts[0], Prompt::Chat(_));
        let kind = if is_chat { PromptKind::Conversation } else { PromptKind::Completion };
        let (wishes, plan) = (ranks.wishes(&headers, body)?, Plan::new(state, request)?);
        Ok((ranks.seat(wishes, &plan, kind), plan, reply, source))
    };
    let (seat, plan, reply, source) = exchange::digest(first, body, prepare).await?;
    let (state, rank) = (seat.state(), seat.rank());
    let (header, streamed) = (id.header(&state, &plan.request), plan.request.stream);
    let runs = kv::gather(&state, &plan, source).await;
    let job = if runs { Job::start(&state, plan, arrival)?.seated(seat) } else { Job::declined(plan) };
    let mut response =
        if streamed { stream_reply(job, reply, header) } else { whole_reply(job, reply, header).await? };
    response.headers_mut().insert(RANK_HEADER, rank.into());
    Ok(response)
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
