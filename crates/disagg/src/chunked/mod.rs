//! Chunked decode: a long chat answer is asked for in chunks, so that it queues afresh for each.

mod plan;

use std::convert::Infallible;
use std::num::NonZeroU64;
use std::sync::Arc;

use axum_core::body::Body;
use axum_core::response::Response;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use kvloom_api::{ApiError, JsonObject, sse};

use self::plan::{Chunk, ChunkedDecode};
use crate::reply::{self, WholeReply};
use crate::{Call, Failure, Link, asks_for};

/// Why there is no next chunk.
enum ChunkError {
    Refused(Box<WholeReply>),
    Failed(Failure),
}

/// Sends the request as it is, unless it has a `chunk_size` and chunks would add up to the same answer.
pub(crate) async fn decode(
    call: Call,
    decoder: Arc<dyn Link>,
    chunk_size: Option<NonZeroU64>,
) -> Result<Response, Failure> {
    let Some(plan) = chunk_size.and_then(|chunk_size| ChunkedDecode::new(&call, chunk_size)) else {
        return reply::decode(&*decoder, &call).await;
    };
    match run(call, plan, decoder).await {
        Ok(reply) => Ok(reply),
        Err(ChunkError::Refused(reply)) => Ok(reply.map(Body::from)),
        Err(ChunkError::Failed(failure)) => Err(failure),
    }
}

async fn run(call: Call, mut plan: ChunkedDecode, decoder: Arc<dyn Link>) -> Result<Response, ChunkError> {
    let (head, mut chunk) = ask(&*decoder, &plan.next_call()).await?;
    if !chunk.can_be_continued() {
        // The first chunk used up the transfer, and left its KV in the worker's cache.
        return reply::decode(&*decoder, &call.with_no_transfer()).await.map_err(ChunkError::Failed);
    }
    plan.add(&mut chunk);
    if asks_for(&call.body, "stream") {
        let mut reply = reply::map_body(head, |_| events(plan, &chunk, decoder));
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(sse::CONTENT_TYPE));
        reply.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        return Ok(reply);
    }
    while !plan.is_done() {
        chunk = advance(&mut plan, &*decoder).await?;
    }
    Ok(reply::map_body(head, |_| plan.whole_reply(chunk).to_bytes().into()))
}

async fn advance(plan: &mut ChunkedDecode, decoder: &dyn Link) -> Result<Chunk, ChunkError> {
    let mut outcome = ask(decoder, &plan.next_call()).await;
    // Near the end of the context a whole chunk no longer fits. Without a limit, the worker takes what room is left.
    if matches!(&outcome, Err(ChunkError::Refused(reply)) if reply.status() == StatusCode::BAD_REQUEST)
        && let Some(call) = plan.last_call()
    {
        outcome = ask(decoder, &call).await;
    }
    let (_, mut chunk) = outcome?;
    plan.add(&mut chunk);
    Ok(chunk)
}

async fn ask(decoder: &dyn Link, call: &Call) -> Result<(WholeReply, Chunk), ChunkError> {
    let reply = reply::decode(decoder, call).await.map_err(ChunkError::Failed)?;
    let reply = reply::whole(reply).await.map_err(|error| ChunkError::Failed(error.into()))?;
    if !reply.status().is_success() {
        return Err(ChunkError::Refused(Box::new(reply)));
    }
    let chunk = Chunk::read(reply::decoded_object(&reply).map_err(ChunkError::Failed)?);
    Ok((reply, chunk.ok_or_else(|| ChunkError::Failed(Failure::DecodeMalformed("not a chat completion".into())))?))
}

fn events(plan: ChunkedDecode, first: &Chunk, decoder: Arc<dyn Link>) -> Body {
    let first = frame(&plan.event(first).to_bytes());
    let rest = stream::unfold(Some((plan, decoder)), async |state| {
        let (mut plan, decoder) = state?;
        if plan.is_done() {
            return Some((frame(&plan.usage_event()?.to_bytes()), None));
        }
        Some(match advance(&mut plan, &*decoder).await {
            Ok(chunk) => (frame(&plan.event(&chunk).to_bytes()), Some((plan, decoder))),
            Err(error) => (frame(error.event().as_bytes()), None),
        })
    });
    Body::from_stream(
        stream::iter([first]).chain(rest).chain(stream::iter([frame(b"[DONE]")])).map(Ok::<_, Infallible>),
    )
}

fn frame(data: &[u8]) -> Vec<u8> {
    [b"data: ", data, b"\n\n"].concat()
}

impl ChunkError {
    /// Once a stream has begun, an error can only be an event.
    fn event(self) -> String {
        let error = match self {
            Self::Failed(failure) => ApiError::bad_gateway(failure.to_string()),
            Self::Refused(reply) => {
                let envelope = JsonObject::parse(reply.body().clone()).unwrap_or_default();
                let message = envelope.object("error").unwrap_or(envelope).get("message");
                ApiError::new(
                    reply.status(),
                    message.unwrap_or_else(|| String::from_utf8_lossy(reply.body()).into_owned()),
                )
            }
        };
        error.json()
    }
}
