//! The prefill leg.

use std::sync::Arc;

use axum_core::response::Response;
use kvloom_api::{ApiType, JsonObject, ReplyObserver, Reuse, sse};

use crate::reply::{self, Whole};
use crate::usage::Rewriter;
use crate::{Address, Call, Failure, LegFailure, Link, PrefillFailure, Retries};

/// The worker that is to compute one request's prompt.
pub struct Prefiller {
    /// It outlives the leg while a lease may have to be given back.
    pub(crate) link: Arc<dyn Link>,
    _held: Box<dyn Send>,
}

/// A prefill worker's 2xx reply.
pub(crate) struct Answer {
    api: ApiType,
    reply: Whole,
}

impl Prefiller {
    pub fn new(link: Arc<dyn Link>) -> Self {
        Self::holding(link, ())
    }

    /// `held` is dropped as soon as the prefill leg has ended, however it ends. A driver counts load with it.
    pub fn holding(link: Arc<dyn Link>, held: impl Send + 'static) -> Self {
        Self { link, _held: Box::new(held) }
    }

    pub(crate) fn address(&self) -> Address {
        self.link.address()
    }

    pub(crate) async fn run(self, call: Call, retries: Retries) -> Result<Answer, PrefillFailure> {
        let request = call.request();
        let mut retries_left = retries.most;
        loop {
            match ask(&*self.link, request.clone()).await {
                Ok(reply) => return Ok(Answer { api: call.api, reply }),
                Err(failure) if failure.may_pass() && retries_left > 0 => retries_left -= 1,
                Err(failure) => return Err(failure),
            }
            tokio::time::sleep(retries.backoff).await;
        }
    }
}

/// The whole reply to a leg that must get 2xx.
pub async fn ask(link: &dyn Link, request: http::Request<bytes::Bytes>) -> Result<Whole, PrefillFailure> {
    accepted(link.send(request).await?).await
}

/// The whole of a reply that must be 2xx.
pub(crate) async fn accepted(reply: Response) -> Result<Whole, LegFailure> {
    let reply = reply::whole(reply).await?;
    if reply.status().is_success() { Ok(reply) } else { Err(PrefillFailure::Refused(Box::new(reply))) }
}

pub(crate) fn object(reply: &Whole) -> Result<JsonObject, LegFailure> {
    JsonObject::parse(reply.body().clone()).map_err(|error| PrefillFailure::Malformed(error.to_string()))
}

impl Answer {
    pub(crate) fn object(&self) -> Result<JsonObject, PrefillFailure> {
        object(&self.reply)
    }

    /// Nothing was reused unless the worker says so.
    pub(crate) fn reuse(&self) -> Reuse {
        let mut observer = ReplyObserver::new(sse::is_stream(self.reply.headers()));
        observer.observe(self.reply.body());
        observer.finish().unwrap_or_default().reuse()
    }

    /// The decode worker's reply, with the usage that one worker would have reported.
    pub(crate) async fn correct(&self, decoded: Response) -> Result<Response, Failure> {
        Rewriter::new(self.api, self.reuse()).apply(decoded).await
    }
}

/// The two requests of a handshake in which the second does not depend on the answer to the first.
pub(crate) struct Legs {
    pub prefill: Call,
    pub decode: Call,
}

impl Legs {
    pub(crate) async fn in_turn(self, prefiller: Prefiller, decoder: &dyn Link) -> Result<Response, Failure> {
        let answer = prefiller.run(self.prefill, Retries::default()).await?;
        answer.correct(reply::decode(decoder, &self.decode).await?).await
    }
}
