//! One inference request, from HTTP to HTTP, whatever its API.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::response::Response;
use kvloom_api::{
    ApiError, ApiType, EC_TRANSFER_PARAMS, ENCODE_STAGE, Finish, Header, JsonObject, LocalAddress, Prompt, RANK_HEADER,
    Reply, RequestNotes, SEED_HEADER, STAGE_HEADER,
};
use kvloom_route::PromptKind;
use kvloom_trace::Parent;
use serde_json::{Map, Value};

use crate::exchange::{self, GivenId, json_response};
use crate::generate::{Arrival, Job};
use crate::images::{self, Need};
use crate::kv::{self, Offer, Running, Source};
use crate::plan::Plan;
use crate::ranks::Ranks;
use crate::{State, stored, stream};

/// A reply up to this long is written in about a millisecond.
const INLINE_REPLY_TOKENS: usize = 256;

pub(crate) async fn handle(ranks: Arc<Ranks>, api: ApiType, request: Request) -> Response {
    let id = GivenId::of(&request);
    let response = respond(ranks, api, &id, request).await;
    id.echo(response.unwrap_or_else(|error| api.error_response(error)))
}

async fn respond(ranks: Arc<Ranks>, api: ApiType, id: &GivenId, request: Request) -> Result<Response, ApiError> {
    let reached_at = request.extensions().get().map(|LocalAddress(address)| *address);
    let encode_only = request.headers().get(STAGE_HEADER).is_some_and(|stage| stage == ENCODE_STAGE);
    let (first, headers) = (ranks.states[0].clone(), request.headers().clone());
    let notes = RequestNotes::of(request.extensions());
    let body = exchange::body(&first, request).await?;
    let seed = headers.get(SEED_HEADER).and_then(|seed| seed.to_str().ok()?.parse().ok());
    let label = Running::label_in(&headers);
    let arrival = Arrival { time: Instant::now(), reached_at, trace: Parent::of(&headers) };
    let (theirs, responses) = (ranks.clone(), stored::of_tenant(&first, &headers));
    let parse = move |body: &[u8]| {
        let (mut request, reply) = api.parse_with(body, &responses)?;
        notes.write(|notes| notes.model.clone_from(&request.model));
        request.options.sampling.seed = request.options.sampling.seed.or(seed);
        let source = Offer::of(&request).map(Source::new);
        Ok((request, (reply, source, theirs.wishes(&headers, body)?)))
    };
    let plan = move |state: &State, (request, (reply, source, wishes)): (kvloom_api::Request, _)| {
        let is_chat = matches!(request.prompts[0], Prompt::Chat(_));
        let kind = if is_chat { PromptKind::Conversation } else { PromptKind::Completion };
        let plan = Plan::new(state, request)?;
        let seat = ranks.seat(wishes, &plan, kind);
        let running = Running::start(seat.state(), &plan, label);
        Ok((seat, running, plan, reply, source))
    };
    let (seat, running, plan, reply, source) = exchange::digest_with_media(first, body, parse, plan).await?;
    let (state, rank) = (seat.state(), seat.rank());
    let (header, streamed) = (id.header(&state, &plan.request), plan.request.stream);
    let (planned, has_source) = (Instant::now(), source.is_some());
    let (need, finish) = if encode_only {
        (Some(Need::Others), Some(Finish::Length))
    } else if kv::gather(&state, &plan, source).await {
        (Some(Need::Prompt), None)
    } else {
        (None, Some(Finish::CacheThreshold))
    };
    if let Some(trace) = arrival.trace.filter(|_| has_source) {
        trace.record("engine.pull_kv", planned..Instant::now(), &[]);
    }
    if let Some(need) = need {
        images::supply(&state, &plan, need).await?;
    }
    // llm-d's sidecar marks an encoder's request by nothing but its one token.
    let is_leg = encode_only || plan.prompts[0].max_tokens == 1;
    let offers = is_leg.then(|| images::offers(&state, &plan, arrival)).flatten();
    let job = match finish {
        None => Job::start_turn(&state, plan, arrival, &header)?.seated(seat).recorded(running),
        Some(finish) => Job::ended(plan, finish),
    };
    let mut response = if streamed {
        stream::reply(state, job, reply, header)
    } else {
        whole_reply(job, reply, header, offers).await?
    };
    response.headers_mut().insert(RANK_HEADER, rank.into());
    Ok(response)
}

async fn whole_reply(
    job: Job,
    reply: Box<dyn Reply>,
    header: Header,
    offers: Option<Map<String, Value>>,
) -> Result<Response, ApiError> {
    let generated = job.collect().await?;
    let prompts = generated.choices.iter().filter_map(|choice| choice.prompt.as_ref());
    let tokens = generated.usage.completion_tokens + prompts.map(|prompt| prompt.logprobs.len()).sum::<usize>();
    let text = exchange::run(tokens > INLINE_REPLY_TOKENS, move || reply.whole(&header, &generated)).await?;
    let Some(offers) = offers else { return Ok(json_response(text)) };
    let mut object = JsonObject::parse(text.into()).map_err(|error| ApiError::internal(error.to_string()))?;
    object.set(EC_TRANSFER_PARAMS, offers);
    Ok(json_response(object.to_bytes()))
}
