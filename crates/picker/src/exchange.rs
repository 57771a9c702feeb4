//! One request's conversation with the proxy, in full-duplex mode: every byte that comes in must be sent back.

use std::future::pending;
use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use kvloom_api::{ApiType, BodyBuffer, REQUEST_ID};
use kvloom_fleet::discovery::Restorer;
use kvloom_net::intake::Intake;
use kvloom_route::Ending;
use kvloom_route::profiles::{Decision, Job, Rejection, Subset};

use crate::dispatcher::Claim;
use crate::grpc::{Call, Outbound, Status};
use crate::metrics::Tracked;
use crate::proto::{Chunk, Event, Metadata, ProcessingRequest, ProcessingResponse, Reply};
use crate::refusal::Refusal;
use crate::replies::Headers;
use crate::request::{Head, Parsed};
use crate::response::Relay;
use crate::{Phase, Picker, replies};

/// Why an exchange ends early.
enum Stop {
    Refused(Refusal),
    Broken(Status),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Broken(status)
    }
}

struct Exchange<'a> {
    picker: &'a Picker,
    outbound: Outbound,
    arrived: Instant,
    head: Head,
    subset: Option<Subset>,
    body: BodyBuffer,
    /// Whether more of the request's body is due.
    is_receiving: bool,
    tracked: Option<Tracked<'a>>,
    placed: Option<Placed>,
    relay: Option<Relay>,
}

struct Placed {
    claim: Claim,
    api: Option<ApiType>,
    is_streamed: bool,
    restorer: Option<Restorer>,
    reply_headers: Headers,
}

pub(crate) async fn run(picker: &Picker, Call { mut inbound, outbound, .. }: Call) -> Result<(), Status> {
    let (arrived, head, body) = (Instant::now(), Head::default(), picker.intake.buffer());
    let mut exchange = Exchange {
        picker,
        outbound,
        arrived,
        head,
        subset: None,
        body,
        is_receiving: false,
        tracked: None,
        placed: None,
        relay: None,
    };
    let mut body_overdue = pin!(tokio::time::sleep(picker.options.body_timeout));
    let stop = loop {
        let message = tokio::select! {
            message = inbound.next::<ProcessingRequest>() => message?,
            () = &mut body_overdue, if exchange.is_receiving => break Stop::Refused(Refusal::body_timed_out()),
            rejection = eviction(exchange.placed.as_mut()) => break Stop::Refused(rejection.into()),
        };
        let Some(ProcessingRequest { event, metadata_context }) = message else { return Ok(()) };
        if let Some(event) = event
            && let Err(stop) = exchange.hear(event, metadata_context.unwrap_or_default()).await
        {
            break stop;
        }
    };
    match stop {
        Stop::Broken(status) => Err(status),
        Stop::Refused(refusal) => {
            let tracked = exchange.tracked.take();
            tracked.unwrap_or_else(|| picker.metrics.track(arrived, "", &Job::default())).failed(refusal.code());
            exchange.outbound.send(replies::immediate(&refusal)).await
        }
    }
}

async fn eviction(placed: Option<&mut Placed>) -> Rejection {
    match placed {
        Some(placed) => placed.claim.outcome().await.err().unwrap_or(Rejection::Evicted),
        None => pending().await,
    }
}

impl Exchange<'_> {
    async fn hear(&mut self, event: Event, metadata: Metadata) -> Result<(), Stop> {
        if self.picker.options.obeys_subsets {
            self.subset = metadata.subset().or(self.subset.take());
        }
        match event {
            Event::RequestHeaders(headers) => {
                let has_no_body = headers.end_of_stream;
                self.head = headers.into();
                if has_no_body {
                    self.place_anywhere().await?;
                }
                self.is_receiving = !has_no_body;
            }
            Event::RequestBody(Chunk { body, end_of_stream }) => {
                self.body.push(body).map_err(|error| Refusal::of_body(error, self.picker.options.max_body_size))?;
                if end_of_stream {
                    self.place(true).await?;
                }
            }
            Event::RequestTrailers(()) => {
                self.place(false).await?;
                self.say([Reply::RequestTrailers(()).into()]).await?;
            }
            Event::ResponseHeaders(headers) => {
                let has_no_body = headers.end_of_stream;
                self.open_response(&headers.into(), metadata.served()).await?;
                if has_no_body {
                    self.end();
                }
            }
            Event::ResponseBody(Chunk { body, end_of_stream }) => {
                self.pass_on(body, end_of_stream, end_of_stream).await?
            }
            Event::ResponseTrailers(()) => {
                self.pass_on(Bytes::new(), true, false).await?;
                self.say([Reply::ResponseTrailers(()).into()]).await?;
            }
        }
        Ok(())
    }

    async fn place_anywhere(&mut self) -> Result<(), Stop> {
        let job = self.picker.job(&self.head.headers, 0);
        let address =
            self.picker.dispatcher.peek(|scheduler, _| scheduler.any(&Job { subset: self.subset.take(), ..job }));
        let destinations = vec![address.ok_or(Refusal::from(Rejection::NoEndpoints))?];
        self.say([replies::destination(&Decision { destinations, ..Decision::default() }, Vec::new(), Vec::new())])
            .await
    }

    /// `is_last` is false if trailers follow the body.
    async fn place(&mut self, is_last: bool) -> Result<(), Stop> {
        let picker = self.picker;
        self.is_receiving = false;
        let (buffer, sender) =
            (std::mem::replace(&mut self.body, picker.intake.buffer()), picker.sender(&self.head.headers));
        let was_encoded = self.head.headers.contains_key(CONTENT_ENCODING);
        let received = Intake::finish(&mut self.head.headers, buffer, sender).await;
        let received = received.map_err(|error| Refusal::of_body(error, picker.options.max_body_size))?;
        // The clone keeps the body counted against the budget, even if an edited copy goes on.
        let Parsed { mut job, body, api, model } = picker.parse(&self.head, received.clone()).await?;
        job.subset = self.subset.take();
        let restorer =
            job.demand.model.as_ref().filter(|&target| *target != model).map(|target| Restorer::new(&model, target));
        let is_streamed = job.demand.streamed;
        let tracked = self.tracked.insert(picker.metrics.track(self.arrived, &model, &job));
        let (mut claim, mut phase) = (picker.dispatcher.submit(job), picker.phase.subscribe());
        let outcome = tokio::select! {
            biased;
            outcome = claim.outcome() => outcome.map_err(Refusal::from),
            status = self.outbound.cancelled() => return Err(status.into()),
            _ = phase.wait_for(|phase| *phase == Phase::Closing) => Err(Refusal::shutting_down()),
        };
        tracked.left_queue(outcome.as_ref());
        let mut decision = outcome?;
        // A proxy may be set to show no responses, so a request counts as served until one says otherwise.
        claim.ending = Ending::Served(None);
        let reply_headers = std::mem::take(&mut decision.reply_headers);
        self.placed = Some(Placed { claim, api, is_streamed, restorer, reply_headers });

        let mut headers = vec![(CONTENT_LENGTH.to_string(), body.len().to_string())];
        if !self.head.headers.contains_key(REQUEST_ID) {
            headers.push((REQUEST_ID.to_string(), uuid::Uuid::new_v4().to_string()));
        }
        let remove = was_encoded.then(|| CONTENT_ENCODING.to_string()).into_iter().collect();
        self.say([replies::destination(&decision, headers, remove)]).await?;
        self.say(replies::chunks(body, is_last, Reply::RequestBody)).await
    }

    async fn open_response(&mut self, head: &Head, served: Option<&str>) -> Result<(), Stop> {
        let mut set = vec![("x-went-into-resp-headers".to_owned(), "true".to_owned())];
        if self.picker.config.echoes_served {
            set.push((
                "x-conformance-test-served-endpoint".to_owned(),
                served.unwrap_or("fail: not reported").to_owned(),
            ));
        }
        let relay = match &mut self.placed {
            Some(placed) => {
                served.inspect(|address| placed.claim.served_by(address));
                set.append(&mut placed.reply_headers);
                Relay::new(head, placed.api, placed.is_streamed, placed.restorer.take())
            }
            None => Relay::new(head, None, false, None),
        };
        let remove = relay.restorer.iter().map(|_| CONTENT_LENGTH.to_string()).collect();
        self.relay = Some(relay);
        self.say([replies::response_headers(set, remove)]).await
    }

    /// After the body's last chunk, the stream ends unless trailers follow.
    async fn pass_on(&mut self, chunk: Bytes, is_last: bool, ends_stream: bool) -> Result<(), Stop> {
        let relay = self.relay.get_or_insert_with(|| Relay::new(&Head::default(), None, false, None));
        if relay.look_at(&chunk) {
            self.placed.iter().for_each(|placed| placed.claim.first_token());
            self.tracked.iter().for_each(Tracked::first_token);
        }
        let ready = relay.push(chunk, is_last).filter(|ready| ends_stream || !ready.is_empty());
        // Before the client can hear of the end, and so before its next request.
        if is_last {
            self.end();
        }
        self.say(ready.into_iter().flat_map(|ready| replies::chunks(ready, ends_stream, Reply::ResponseBody))).await
    }

    async fn say(&self, messages: impl IntoIterator<Item = ProcessingResponse>) -> Result<(), Stop> {
        for message in messages {
            self.outbound.send(message).await?;
        }
        Ok(())
    }

    /// Gives back what the request has taken.
    fn end(&mut self) {
        let (placed, tracked) = (self.placed.take(), self.tracked.take());
        if let Some(((mut placed, tracked), relay)) = placed.zip(tracked).zip(self.relay.as_mut()) {
            placed.claim.ending = relay.ending();
            tracked.answered(relay, placed.claim.ending);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
