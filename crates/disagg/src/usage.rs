//! A decode worker counts transferred KV as cache hits. What was really reused is what the prefill worker reused.

use std::future::ready;

use axum_core::body::Body;
use axum_core::response::Response;
use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, stream};
use kvloom_api::{ApiType, JsonObject, Reuse, SseLine, SseLines};

use crate::{Failure, reply};

#[derive(Clone)]
pub(crate) struct Rewriter {
    api: ApiType,
    reuse: Shared<BoxFuture<'static, Reuse>>,
}

impl Rewriter {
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
        if reply::is_stream(reply.headers()) {
            return Ok(reply::map_body(reply, |body| self.events(body)));
        }
        let reply = reply::whole(reply).await.map_err(Failure::decode)?;
        let rewritten = self.json(reply.body().clone()).await;
        Ok(reply::map_body(reply, |body| rewritten.unwrap_or(body).into()))
    }

    fn events(self, body: Body) -> Body {
        let mut lines = SseLines::default();
        let chunks = body.into_data_stream().map(Some).chain(stream::iter([None]));
        let batches = chunks.map(move |chunk| match chunk {
            Some(chunk) => chunk.map(|chunk| lines.push(&chunk)),
            None => Ok(lines.finish().into_iter().collect()),
        });
        Body::from_stream(batches.then(move |batch| self.clone().lines(batch)))
    }

    async fn lines(self, lines: Result<Vec<SseLine>, axum_core::Error>) -> Result<Vec<u8>, axum_core::Error> {
        let mut bytes = Vec::new();
        for mut line in lines? {
            if let Some(data) = line.data()
                && let Some(rewritten) = self.json(data).await
            {
                line = line.with_data(&rewritten);
            }
            bytes.extend_from_slice(&line.0);
        }
        Ok(bytes)
    }

    /// `None` if there is no usage to rewrite.
    async fn json(&self, text: Bytes) -> Option<Bytes> {
        let mut reply = JsonObject::parse(text).ok()?;
        self.api.reuse(&reply)?;
        self.api.set_reuse(&mut reply, self.reuse.clone().await);
        Some(reply.to_bytes())
    }
}
