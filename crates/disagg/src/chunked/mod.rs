//! Chunked decode: a long chat answer is asked for in pieces, so that it queues afresh for each.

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

pub(crate) use self::plan::speaks;
use self::plan::{Piece, Plan};
use crate::reply::{self, Whole};
use crate::{Call, Failure, Link};

/// Why there is no next piece.
enum Halt {
    Refused(Box<Whole>),
    Failed(Failure),
}

/// Sends the request as it is, unless it has a `chunk` size and pieces would add up to the same answer.
pub(crate) async fn decode(call: Call, decoder: Arc<dyn Link>, chunk: Option<NonZeroU64>) -> Result<Response, Failure> {
    let Some(plan) = chunk.and_then(|chunk| Plan::new(&call, chunk)) else {
        return reply::decode(&*decoder, &call).await;
    };
    match run(call, plan, decoder).await {
        Ok(reply) => Ok(reply),
        Err(Halt::Refused(reply)) => Ok(reply.map(Body::from)),
        Err(Halt::Failed(failure)) => Err(failure),
    }
}

async fn run(call: Call, mut plan: Plan, decoder: Arc<dyn Link>) -> Result<Response, Halt> {
    let (head, mut piece) = ask(&*decoder, &plan.next_call()).await?;
    if !piece.can_be_continued() {
        // The first piece used up the transfer, and left its KV in the worker's cache.
        return reply::decode(&*decoder, &call.with_no_transfer()).await.map_err(Halt::Failed);
    }
    plan.add(&mut piece);
    if call.asks_for("stream") {
        let mut reply = reply::map_body(head, |_| events(plan, &piece, decoder));
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(sse::CONTENT_TYPE));
        reply.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        return Ok(reply);
    }
    while !plan.is_done() {
        piece = advance(&mut plan, &*decoder).await?;
    }
    Ok(reply::map_body(head, |_| plan.whole_reply(piece).to_bytes().into()))
}

async fn advance(plan: &mut Plan, decoder: &dyn Link) -> Result<Piece, Halt> {
    let mut outcome = ask(decoder, &plan.next_call()).await;
    // Near the end of the context a whole piece no longer fits. Without a limit, the worker takes what room is left.
    if matches!(&outcome, Err(Halt::Refused(reply)) if reply.status() == StatusCode::BAD_REQUEST)
        && let Some(call) = plan.last_call()
    {
        outcome = ask(decoder, &call).await;
    }
    let (_, mut piece) = outcome?;
    plan.add(&mut piece);
    Ok(piece)
}

async fn ask(decoder: &dyn Link, call: &Call) -> Result<(Whole, Piece), Halt> {
    let reply = reply::decode(decoder, call).await.map_err(Halt::Failed)?;
    let reply = reply::whole(reply).await.map_err(|error| Halt::Failed(Failure::decode(error)))?;
    if !reply.status().is_success() {
        return Err(Halt::Refused(Box::new(reply)));
    }
    let piece = Piece::read(reply::decoded_object(&reply).map_err(Halt::Failed)?);
    Ok((reply, piece.ok_or_else(|| Halt::Failed(Failure::DecodeMalformed("not a chat completion".into())))?))
}

fn events(plan: Plan, first: &Piece, decoder: Arc<dyn Link>) -> Body {
    let first = frame(&plan.event(first).to_bytes());
    let rest = stream::unfold(Some((plan, decoder)), async |state| {
        let (mut plan, decoder) = state?;
        if plan.is_done() {
            return Some((frame(&plan.usage_event()?.to_bytes()), None));
        }
        Some(match advance(&mut plan, &*decoder).await {
            Ok(piece) => (frame(&plan.event(&piece).to_bytes()), Some((plan, decoder))),
            Err(halt) => (frame(halt.event().as_bytes()), None),
        })
    });
    Body::from_stream(
        stream::iter([first]).chain(rest).chain(stream::iter([frame(b"[DONE]")])).map(Ok::<_, Infallible>),
    )
}

fn frame(data: &[u8]) -> Vec<u8> {
    [b"data: ", data, b"\n\n"].concat()
}

impl Halt {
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
