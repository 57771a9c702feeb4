//! One inference request, from HTTP to HTTP, whatever its API.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::HeaderName;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use kvloom_api::{ApiError, ApiType, Header, Reply, read_body};

use crate::generate::Job;
use crate::plan::Plan;
use crate::{State, unix_time};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Work up to about a millisecond stays on the async thread, where it costs no hand-over.
const INLINE_BODY_BYTES: usize = 2048;
const INLINE_REPLY_TOKENS: usize = 256;

pub(crate) async fn handle(state: Arc<State>, api: ApiType, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let given = parts.headers.get(REQUEST_ID).filter(|id| !id.is_empty());
    let request_id = match given {
        Some(id) => String::from_utf8_lossy(id.as_bytes()).into_owned(),
        None => format!("{:016x}", fastrand::u64(..)),
    };
    let header = Header { request_id, created: unix_time(), model: state.options.model_name().into() };
    let mut response = respond(state, api, header, body).await.into_response();
    response.headers_mut().extend(given.map(|id| (REQUEST_ID, id.clone())));
    response
}

async fn respond(state: Arc<State>, api: ApiType, header: Header, body: Body) -> Result<Response, ApiError> {
    let body = read_body(body, state.options.max_body_bytes).await?;
    let arrived = Instant::now();
    let (plan, reply) = prepare(state.clone(), api, body).await?;
    let streamed = plan.stream;
    let job = Job::start(&state, plan, arrived)?;
    if streamed { Ok(stream_reply(job, reply, header)) } else { whole_reply(job, reply, header).await }
}

async fn prepare(state: Arc<State>, api: ApiType, body: Bytes) -> Result<(Plan, Box<dyn Reply>), ApiError> {
    let large = body.len() > INLINE_BODY_BYTES;
    let permit = if large { state.tokenizing.clone().acquire_owned().await.ok() } else { None };
    run(large, move || {
        let _permit = permit;
        let (request, reply) = api.parse(&body)?;
        Ok((Plan::new(&state, request)?, reply))
    })
    .await?
}

async fn whole_reply(job: Job, reply: Box<dyn Reply>, header: Header) -> Result<Response, ApiError> {
    let (choices, usage) = job.collect().await?;
    let prompts = choices.iter().filter_map(|choice| choice.prompt.as_ref());
    let tokens = usage.completion_tokens + prompts.map(|prompt| prompt.logprobs.len()).sum::<usize>();
    let json = run(tokens > INLINE_REPLY_TOKENS, move || reply.whole(&header, &choices, usage)).await?;
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

/// The body owns the job, so a client that hangs up stops it.
fn stream_reply(job: Job, reply: Box<dyn Reply>, header: Header) -> Response {
    let batches = stream::unfold(Some((job, reply, header)), async |open| {
        let (mut job, mut reply, header) = open?;
        Some(match job.next().await {
            Ok(Some(output)) => (reply.chunks(&header, &output), Some((job, reply, header))),
            Ok(None) => (reply.close(&header, Ok(job.usage())), None),
            Err(error) => (reply.close(&header, Err(error)), None),
        })
    });
    Sse::new(batches.flat_map(stream::iter).map(|data| Ok::<_, Infallible>(Event::default().data(data))))
        .into_response()
}

/// Keeps `large` work off the async threads, where it would stall other requests' streams.
async fn run<T: Send + 'static>(large: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    if large {
        tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::internal(error.to_string()))
    } else {
        Ok(work())
    }
}
