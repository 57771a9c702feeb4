//! `shared-storage`: the prefill worker leaves KV in a store that the decode worker also reads.

use std::sync::Arc;

use axum_core::body::Body;
use axum_core::response::Response;
use futures_util::{StreamExt, TryStreamExt};
use kvloom_api::sse::{self, Splitter};
use kvloom_api::{ApiType, has_output};
use serde_json::Value;

use crate::prefill::Legs;
use crate::{Call, Failure, Link, SendError, reply};

/// The request field that names a share of the prompt. A worker that has less of it cached gives up at once.
pub(crate) const THRESHOLD: &str = "cache_hit_threshold";
const GAVE_UP: &str = "cache_threshold";
/// A worker that gives up says so within this many events.
const PEEKED_EVENTS: usize = 3;

/// In the extensions of a reply whose decode worker had enough of the prompt cached to need no prefill worker.
#[derive(Clone, Copy, Debug)]
pub struct Unsplit;

pub(crate) async fn split(call: Call, prefiller: Arc<dyn Link>, decoder: &dyn Link) -> Result<Response, Failure> {
    if call.body.contains(THRESHOLD)
        && let Some(mut reply) = try_decode_first(&call, decoder).await?
    {
        reply.extensions_mut().insert(Unsplit);
        return Ok(reply);
    }
    let decode = call.with_field(THRESHOLD, 0);
    Legs { prefill: decode.capped(), decode }.sequentially(prefiller, decoder).await
}

/// Sends the request to the decode worker alone. `None` if that found too little of the prompt cached.
async fn try_decode_first(call: &Call, decoder: &dyn Link) -> Result<Option<Response>, Failure> {
    let reply = reply::decode(decoder, call).await?;
    if !reply.status().is_success() {
        return Ok(Some(reply));
    }
    if sse::is_stream(reply.headers()) {
        let (head, body) = reply.into_parts();
        return Ok(peek(call.api, body).await?.map(|body| Response::from_parts(head, body)));
    }
    let reply = reply::whole(reply).await?;
    let json = serde_json::from_slice(reply.body());
    let json = json.map_err(|error| Failure::DecodeMalformed(format!("not JSON: {error}")))?;
    Ok((!gave_up(call.api, &json)).then(|| reply.map(Body::from)))
}

/// Reads no further than the first output, so that a real answer is not held up.
async fn peek(api: ApiType, body: Body) -> Result<Option<Body>, Failure> {
    let mut chunks = body.into_data_stream().fuse();
    let (mut read, mut splitter, mut events) = (Vec::new(), Splitter::default(), 0);
    'peeking: loop {
        let chunk = chunks.try_next().await.map_err(|error| SendError::Failed(error.to_string()))?;
        let batch = match &chunk {
            Some(chunk) => splitter.push_lenient(chunk.clone()),
            None => splitter.finish(),
        };
        read.extend(chunk);
        for data in sse::data(&batch) {
            let event = serde_json::from_slice(data).unwrap_or_default();
            if gave_up(api, &event) {
                return Ok(None);
            }
            events += 1;
            if events == PEEKED_EVENTS || has_output(data) {
                break 'peeking;
            }
        }
        if chunks.is_done() {
            break;
        }
    }
    Ok(Some(reply::rejoin(read, chunks)))
}

fn gave_up(api: ApiType, reply: &Value) -> bool {
    let own_places: &[&str] = match api {
        ApiType::Chat | ApiType::Completions | ApiType::Generate => &[],
        ApiType::Responses => &["/incomplete_details/reason", "/response/incomplete_details/reason"],
        ApiType::Messages => &["/stop_reason", "/delta/stop_reason", "/message/stop_reason"],
    };
    let places = own_places.iter().chain(&["/choices/0/finish_reason"]);
    places.filter_map(|place| reply.pointer(place)).any(|reason| reason == GAVE_UP)
}
