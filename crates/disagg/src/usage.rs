//! A decode worker counts transferred KV as cache hits. What was really reused is what the prefill worker reused.

use std::future::ready;

use axum_core::body::Body;
use axum_core::response::Response;
use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use kvloom_api::sse::{self, Splitter};
use kvloom_api::{ApiType, JsonObject, ReportedUsage, Reuse};

use crate::{Failure, reply};

#[derive(Clone)]
pub(crate) struct UsageRewriter {
    api: ApiType,
    reuse: Shared<BoxFuture<'static, Reuse>>,
}

impl UsageRewriter {
    pub(crate) fn new(api: ApiType, reuse: Reuse) -> Self {
        Self::awaiting(api, ready(reuse))
    }

    /// `reuse` is not polled until a usage needs it.
    pub(crate) fn awaiting(api: ApiType, reuse: impl Future<Output = Reuse> + Send + 'static) -> Self {
        Self { api, reuse: reuse.boxed().shared() }
    }

    /// An unstreamed 2xx reply comes back read whole. An error is left alone.
    pub(crate) async fn apply(self, reply: Response) -> Result<Response, Failure> {
        if !reply.status().is_success() {
            return Ok(reply);
        }
        if sse::is_stream(reply.headers()) {
            return Ok(reply::map_body(reply, |body| self.events(body)));
        }
        let reply = reply::whole(reply).await?;
        let rewritten = match has_usage(reply.body()) {
            true => with_reuse(self.api, reply.body().clone(), self.reuse.await),
            false => None,
        };
        Ok(reply::map_body(reply, |body| rewritten.unwrap_or(body).into()))
    }

    fn events(self, body: Body) -> Body {
        let mut splitter = Splitter::default();
        let chunks = body.into_data_stream().map(Some).chain(stream::iter([None]));
        let batches = chunks.map(move |chunk| match chunk {
            Some(chunk) => chunk.map(|chunk| splitter.push_lenient(chunk)),
            None => Ok(splitter.finish()),
        });
        Body::from_stream(batches.and_then(move |batch| self.clone().batch(batch).map(Ok)))
    }

    async fn batch(self, batch: Bytes) -> Bytes {
        if !sse::data(&batch).any(has_usage) {
            return batch;
        }
        let reuse = self.reuse.await;
        sse::edit_data(&batch, |data| has_usage(&data).then(|| with_reuse(self.api, data, reuse))?)
    }
}

fn has_usage(reply: &[u8]) -> bool {
    ReportedUsage::read(reply).is_some()
}

fn with_reuse(api: ApiType, reply: Bytes, reuse: Reuse) -> Option<Bytes> {
    let mut reply = JsonObject::parse(reply).ok()?;
    api.set_reuse(&mut reply, reuse);
    Some(reply.to_bytes())
}
