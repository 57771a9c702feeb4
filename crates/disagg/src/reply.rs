//! Reading a worker's reply, and watching one go by.

use axum_core::body::Body;
use axum_core::response::Response;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::CONTENT_LENGTH;
use http_body_util::{BodyExt, Limited};
use kvloom_api::{JsonObject, limits, sse};

use crate::{Call, Failure, Link, SendError};

pub(crate) type WholeReply = http::Response<Bytes>;

pub(crate) async fn decode(decoder: &dyn Link, call: &Call) -> Result<Response, Failure> {
    Ok(decoder.send(call.request()).await?)
}

pub(crate) async fn whole(reply: Response) -> Result<WholeReply, SendError> {
    let (head, body) = reply.into_parts();
    let body = Limited::new(body, limits::REPLY_BYTES).collect().await;
    Ok(WholeReply::from_parts(head, body.map_err(|error| SendError::Failed(error.to_string()))?.to_bytes()))
}

pub(crate) fn decoded_object(reply: &WholeReply) -> Result<JsonObject, Failure> {
    JsonObject::parse(reply.body().clone()).map_err(|error| Failure::DecodeMalformed(error.to_string()))
}

/// `reply` with another body, whose length may differ.
pub(crate) fn map_body<B>(mut reply: http::Response<B>, map: impl FnOnce(B) -> Body) -> Response {
    reply.headers_mut().remove(CONTENT_LENGTH);
    reply.map(map)
}

/// A body that starts with the chunks that were already read from it.
pub(crate) fn rejoin(
    read: Vec<Bytes>,
    rest: impl Stream<Item = Result<Bytes, axum_core::Error>> + Send + 'static,
) -> Body {
    Body::from_stream(stream::iter(read).map(Ok).chain(rest))
}

/// Calls `completed` once a 2xx reply has run to its end. After any other outcome it is dropped uncalled.
///
/// An unstreamed reply must already have been read whole.
pub(crate) fn on_completion(reply: Response, completed: impl FnOnce() + Send + 'static) -> Response {
    if !reply.status().is_success() {
        return reply;
    }
    if !sse::is_stream(reply.headers()) {
        completed();
        return reply;
    }
    reply.map(|body| {
        let start = (body.into_data_stream(), completed);
        Body::from_stream(stream::try_unfold(start, async |(mut chunks, completed)| match chunks.next().await {
            Some(chunk) => chunk.map(|chunk| Some((chunk, (chunks, completed)))),
            None => {
                completed();
                Ok(None)
            }
        }))
    })
}
