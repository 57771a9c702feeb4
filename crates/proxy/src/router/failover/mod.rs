//! Streams that outlive their worker.
//!
//! The client is sent whole events only, and a `Transcript` notes them. If the worker dies, another takes over in one
//! of two ways. A request whose reply is determined is *replayed*: sent again as it was, with the events that the
//! client already has checked and dropped. Any other is *continued*, with the reply so far added to its prompt.

mod continuation;
mod events;
mod transcript;

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use kvloom_api::{ApiError, ApiType, JsonObject, sse};
use kvloom_route::EndpointId;

use self::continuation::{Continuation, heeds_our_seed, is_determined};
use self::events::{Events, data};
use self::transcript::Transcript;
use super::labels::Answerer;
use super::request::ClientRequest;
use crate::Gateway;

/// Makes a successful stream survive its worker. Any other response is returned as it is.
pub(super) fn protect(gateway: &Gateway, client: ClientRequest, mut response: Response) -> Response {
    let Some(api) = client.api.filter(|_| is_event_stream(&response)) else { return response };
    let Some(Answerer(member)) = response.extensions_mut().remove() else { return response };
    response.headers_mut().remove(CONTENT_LENGTH);
    let (gateway, events, transcript) = (gateway.clone(), Events::of(&mut response), Transcript::new(api));
    let (client, tried) = (client.compacted(), vec![member.id]);
    let relay = Box::new(Relay { gateway, client, events, transcript, tried, resumed: None, ended: false });
    let batches = stream::unfold(relay, async |mut relay| Some((Ok::<_, Infallible>(relay.next().await?), relay)));
    response.map(|_| Body::from_stream(batches))
}

fn is_event_stream(response: &Response) -> bool {
    let headers = response.headers();
    sse::is_stream(headers) && response.status().is_success() && !headers.contains_key(CONTENT_ENCODING)
}

struct Relay {
    gateway: Gateway,
    client: ClientRequest,
    events: Events,
    transcript: Transcript,
    /// The workers that have had the request.
    tried: Vec<EndpointId>,
    /// Set once `events` is not the first worker's: the tokens of the reply that its worker takes for prompt.
    resumed: Option<u64>,
    ended: bool,
}

impl Relay {
    /// The next bytes for the client.
    async fn next(&mut self) -> Option<Bytes> {
        while !self.ended {
            let cause = match self.events.next_batch().await {
                Ok(batch) => match self.pass(batch) {
                    Ok(passed) => return Some(passed),
                    Err(failure) => failure,
                },
                Err(None) if self.transcript.may_end() => break,
                Err(_) if self.transcript.has_ended() => break,
                Err(cause) => cause.unwrap_or_else(|| "its stream ended early".to_owned()),
            };
            self.events.give_up();
            // Boxed, so that a healthy stream does not carry its state.
            let resumed = Box::pin(self.resume()).await;
            self.gateway.fleet.metrics.stream_broke(resumed);
            tracing::warn!(resumed, "a worker failed mid-stream: {cause}");
            if !resumed {
                self.ended = true;
                self.client.notes.write(|notes| notes.has_failed = true);
                let message = format!("The worker failed mid-stream, and no other could continue the reply: {cause}");
                return Some(self.transcript.error_events(&ApiError::bad_gateway(message)));
            }
        }
        None
    }

    /// Notes the events of `batch`, up to one by which the worker says that it has failed.
    fn pass(&mut self, batch: Bytes) -> Result<Bytes, String> {
        let mut passed = 0;
        for event in sse::events(&batch) {
            if let Err(failure) = self.transcript.note(data(event)) {
                if passed == 0 {
                    return Err(failure);
                }
                self.events.put_back(batch.slice(passed..));
                break;
            }
            passed += event.len();
        }
        let passed = batch.slice(..passed);
        let Some(carried) = self.resumed else { return Ok(passed) };
        Ok(sse::edit_data(&passed, |data| {
            let mut event = JsonObject::parse(data).ok()?;
            self.transcript.adopt(&mut event, carried);
            Some(event.to_bytes())
        }))
    }

    async fn resume(&mut self) -> bool {
        let Ok(request) = JsonObject::parse(self.client.request.body().clone()) else { return false };
        if self.tried.len() > self.gateway.config.retries as usize {
            return false;
        }
        let api = self.transcript.api;
        let continuation = Continuation::of(&request, &self.transcript);
        // Token ids continue exactly, and spare the worker writing the reply again.
        let is_exact = continuation.is_some() && api == ApiType::Generate;
        let is_seeded = continuation.is_none() && self.gateway.fleet.serving().any(|member| heeds_our_seed(&member));
        let is_replayable = is_determined(api, &request) || self.transcript.is_blank() || is_seeded;
        let mut answerer = None;
        if is_replayable && !is_exact && self.resumed.is_none_or(|carried| carried == 0) {
            answerer = self.replay().await;
        }
        if let (None, Some(continuation)) = (answerer, continuation) {
            answerer = self.continue_with(continuation).await;
        }
        self.tried.extend(answerer);
        answerer.is_some()
    }

    async fn replay(&mut self) -> Option<EndpointId> {
        let (Answerer(member), mut events) = self.open(self.client.clone(), self.tried.clone()).await?;
        let mut again = Transcript::new(self.transcript.api);
        while again.events() < self.transcript.events() {
            again.note(data(&events.next_event().await?)).ok()?;
        }
        again.equals(&self.transcript).then_some(())?;
        self.transcript.follow(again);
        (self.events, self.resumed) = (events, Some(0));
        Some(member.id)
    }

    async fn continue_with(&mut self, continuation: Continuation) -> Option<EndpointId> {
        let unable = self.gateway.fleet.members().into_iter().filter(|(member, _)| !continuation.suits(member));
        let avoid = unable.map(|(member, _)| member.id).chain(self.tried.iter().copied()).collect();
        let mut client = self.client.clone();
        *client.request.body_mut() = continuation.body;
        client.request.headers_mut().remove(CONTENT_LENGTH);
        let (Answerer(member), events) = self.open(client, avoid).await?;
        (self.events, self.resumed) = (events, Some(continuation.carried));
        Some(member.id)
    }

    // The relay's body is not `Sync`, so the future must not borrow the relay.
    fn open(
        &self,
        mut client: ClientRequest,
        avoid: Vec<EndpointId>,
    ) -> impl Future<Output = Option<(Answerer, Events)>> + use<> {
        let gateway = self.gateway.clone();
        async move {
            let mut response = Some(gateway.forward(&mut client, avoid).await).filter(is_event_stream)?;
            Some((response.extensions_mut().remove()?, Events::of(&mut response)))
        }
    }
}
