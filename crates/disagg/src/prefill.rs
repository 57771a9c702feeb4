//! The prefill leg.

use std::sync::Arc;
use std::time::Duration;

use axum_core::response::Response;
use kvloom_api::{ApiType, JsonObject, ReplyObserver, Reuse, sse};

use crate::reply::{self, WholeReply};
use crate::usage::UsageRewriter;
use crate::{Call, Failure, LegFailure, Link};

/// Further tries at the same prefill worker, after a transient failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retries {
    pub max: u32,
    pub backoff: Duration,
}

/// A prefill worker's 2xx reply.
pub(crate) struct PrefillReply {
    api: ApiType,
    reply: WholeReply,
}

pub(crate) async fn run(prefiller: Arc<dyn Link>, call: Call, retries: Retries) -> Result<PrefillReply, LegFailure> {
    let request = call.request();
    let mut retries_left = retries.max;
    loop {
        match ask(&*prefiller, request.clone()).await {
            Ok(reply) => return Ok(PrefillReply { api: call.api, reply }),
            Err(failure) if failure.is_transient() && retries_left > 0 => retries_left -= 1,
            Err(failure) => return Err(failure),
        }
        tokio::time::sleep(retries.backoff).await;
    }
}

/// Sends a request and reads its whole reply. Any status but 2xx is an error.
pub async fn ask(link: &dyn Link, request: http::Request<bytes::Bytes>) -> Result<WholeReply, LegFailure> {
    accepted(link.send(request).await?).await
}

/// Reads a whole reply. Any status but 2xx is an error.
pub(crate) async fn accepted(reply: Response) -> Result<WholeReply, LegFailure> {
    let reply = reply::whole(reply).await?;
    if reply.status().is_success() { Ok(reply) } else { Err(LegFailure::Refused(Box::new(reply))) }
}

pub(crate) fn object(reply: &WholeReply) -> Result<JsonObject, LegFailure> {
    JsonObject::parse(reply.body().clone()).map_err(|error| LegFailure::Malformed(error.to_string()))
}

impl PrefillReply {
    pub(crate) fn object(&self) -> Result<JsonObject, LegFailure> {
        object(&self.reply)
    }

    /// What the prefill worker reused of the prompt: nothing, unless its usage says otherwise.
    pub(crate) fn reuse(&self) -> Reuse {
        let mut observer = ReplyObserver::new(sse::is_stream(self.reply.headers()));
        observer.observe(self.reply.body());
        observer.finish().unwrap_or_default().reuse()
    }

    /// The decode worker's reply, with the usage that one worker would have reported.
    pub(crate) async fn correct(&self, decoded: Response) -> Result<Response, Failure> {
        UsageRewriter::new(self.api, self.reuse()).apply(decoded).await
    }
}

/// The two requests of a handshake in which the second does not depend on the answer to the first.
pub(crate) struct Legs {
    pub prefill: Call,
    pub decode: Call,
}

impl Legs {
    pub(crate) async fn sequentially(self, prefiller: Arc<dyn Link>, decoder: &dyn Link) -> Result<Response, Failure> {
        let answer = run(prefiller, self.prefill, Retries::default()).await?;
        answer.correct(reply::decode(decoder, &self.decode).await?).await
    }
}
