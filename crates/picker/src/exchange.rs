//! One request's conversation with the proxy, in full-duplex mode: every byte that comes in must be sent back.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use kvloom_api::kv_routes::PREFIX_HEADER;
use kvloom_api::{ApiType, BodyBuffer, REQUEST_ID, kv_routes};
use kvloom_fleet::discovery::Restorer;
use kvloom_fleet::pages::show_refusal;
use kvloom_fleet::{Member, Prepared, Route};
use kvloom_net::access::{self, AccessRecord};
use kvloom_net::intake::Intake;
use kvloom_net::legs::QUEUE_SPAN;
use kvloom_route::{Ending, Rejection, RoutingRequest, Subset};
use kvloom_trace::{Span, TRACEPARENT};

use crate::grpc::{Call, Outbound, Status};
use crate::metrics::Tracked;
use crate::picker::Phase;
use crate::proto::{Chunk, Event, Metadata, ProcessingRequest, ProcessingResponse, Reply};
use crate::refusal::Refusal;
use crate::replies::{Addresses, destination_of};
use crate::request::{self, Head};
use crate::response::Relay;
use crate::{Picker, replies};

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
    /// Present from the request's headers on, if the picker has an access log or traces.
    record: Option<AccessRecord>,
}

struct Placed {
    route: Route,
    api: Option<ApiType>,
    is_streamed: bool,
    restorer: Option<Restorer>,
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
        record: None,
    };
    let mut body_overdue = pin!(tokio::time::sleep(picker.options.body_timeout));
    let stop = loop {
        let message = tokio::select! {
            message = inbound.next::<ProcessingRequest>() => message?,
            () = &mut body_overdue, if exchange.is_receiving => break Stop::Refused(Refusal::body_timed_out()),
            () = eviction(exchange.placed.as_mut()) => break Stop::Refused(Rejection::Evicted.into()),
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
            show_refusal(&picker.fleet, None, refusal.status);
            let tracked = exchange.tracked.take();
            tracked
                .unwrap_or_else(|| picker.metrics.track(arrived, "", &RoutingRequest::default(), 0))
                .failed(refusal.code());
            if let Some(mut record) = exchange.record.take() {
                record.answered(refusal.status, &HeaderMap::new(), None);
                record.completed();
            }
            exchange.outbound.send(replies::immediate(&refusal)).await
        }
    }
}

async fn eviction(placed: Option<&mut Placed>) {
    match placed {
        Some(placed) => placed.route.eviction.happens().await,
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
                let Head { method, path, headers, .. } = &mut self.head;
                self.record = access::is_on().then(|| AccessRecord::start(method, path, headers));
                if kv_routes::has_path(&self.head.path) {
                    return Err(Refusal::not_for_clients().into());
                }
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
                    self.complete();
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
        let subset = self.subset.take();
        let address = self.picker.fleet.peek(|scheduler, _| Some(scheduler.any(subset.as_ref())?.address.clone()));
        let to = Addresses::only(address.ok_or(Refusal::from(Rejection::NoEndpoint))?);
        self.say([replies::destination(&to, Vec::new(), Vec::new())]).await
    }

    /// `is_last` is false if trailers follow the body.
    async fn place(&mut self, is_last: bool) -> Result<(), Stop> {
        let picker = self.picker;
        self.is_receiving = false;
        let (buffer, sender) =
            (std::mem::replace(&mut self.body, picker.intake.buffer()), picker.fleet.sender(&self.head.headers));
        let was_encoded = self.head.headers.contains_key(CONTENT_ENCODING);
        let received = Intake::finish(&mut self.head.headers, buffer, sender).await;
        let received = received.map_err(|error| Refusal::of_body(error, picker.options.max_body_size))?;
        let (prepared, api) =
            request::read(&picker.fleet, &picker.options.parsers, &self.head, received.clone()).await?;
        let Prepared { request, edited_body, model, restorer, objective, tokenize_time } = prepared;
        tokenize_time.inspect(|&time| picker.metrics.tokenized(time));
        let (request, mut body) =
            (Arc::new(RoutingRequest { subset: self.subset.take(), ..request }), edited_body.unwrap_or(received));
        let notes = self.record.as_ref().map(|record| record.notes.clone()).unwrap_or_default();
        notes.write(|notes| notes.model.clone_from(&model));
        let tracked = picker.metrics.track(self.arrived, &model.unwrap_or_default(), &request, objective.unwrap_or(0));
        let (tracked, started, mut phase) = (self.tracked.insert(tracked), Instant::now(), picker.phase.subscribe());
        let queued = Span::step(QUEUE_SPAN, &self.head.headers);
        let placing = picker.fleet.submit(request.clone(), &[]);
        tracked.submitted(started, &request);
        let outcome = tokio::select! {
            biased;
            outcome = placing => outcome.map_err(Refusal::from),
            status = self.outbound.cancelled() => return Err(status.into()),
            _ = phase.wait_for(|phase| *phase == Phase::Closing) => Err(Refusal::shutting_down()),
        };
        drop(queued);
        tracked.left_queue(outcome.as_ref());
        let mut route = outcome?;
        notes.write(|notes| route.note_in(notes));
        // A proxy may be set to show no responses, so a request counts as served until one says otherwise.
        route.decode.set_ending(Ending::Served(None));
        api.inspect(|_| route.decode.show_on_live_page(&request.tenant));
        route.prefill.iter().for_each(|leg| route.decode.prefilled_by(&leg.member, leg.placement));
        // An engine with no sidecar finds its source in the body. A sidecar removes that, and goes by the header.
        let holder = route.source.clone().filter(|_| api.is_some() && route.prefill.is_none());
        if let Some(holder) = holder.filter(|holder| holder.serves_pulls())
            && let Some(source) = holder.pull_source(&self.head.headers).await
        {
            body = source.added_to(body.clone()).unwrap_or(body);
        }
        let to = Addresses::of(&route, picker.options.primary_port);
        self.placed = Some(Placed { route, api, is_streamed: request.streamed, restorer });

        let mut headers = vec![(CONTENT_LENGTH.to_string(), body.len().to_string())];
        if !self.head.headers.contains_key(REQUEST_ID) {
            headers.push((REQUEST_ID.to_string(), uuid::Uuid::new_v4().to_string()));
        }
        // The worker's spans are to hang from the picker's.
        let parent = self.head.headers.get(TRACEPARENT).filter(|_| kvloom_trace::is_on());
        headers.extend(parent.and_then(|parent| Some((TRACEPARENT.to_owned(), parent.to_str().ok()?.to_owned()))));
        let mut remove = Vec::from_iter(was_encoded.then(|| CONTENT_ENCODING.to_string()));
        match picker.fleet.label(&request.prompt) {
            Some(label) => headers.push((PREFIX_HEADER.to_string(), label)),
            None => remove.push(PREFIX_HEADER.to_string()),
        }
        self.say([replies::destination(&to, headers, remove)]).await?;
        self.say(replies::chunks(body, is_last, Reply::RequestBody)).await
    }

    async fn open_response(&mut self, head: &Head, served: Option<&str>) -> Result<(), Stop> {
        let mut set = vec![("x-went-into-resp-headers".to_owned(), "true".to_owned())];
        if self.picker.options.echoes_served {
            set.push((
                "x-conformance-test-served-endpoint".to_owned(),
                served.unwrap_or("fail: not reported").to_owned(),
            ));
        }
        let relay = match &mut self.placed {
            Some(placed) => {
                let Route { decode, fallbacks, reply_headers, .. } = &mut placed.route;
                let was_told =
                    |member: &&Arc<Member>| served == Some(&destination_of(member, self.picker.options.primary_port));
                let told = [&decode.member].into_iter().chain(&*fallbacks).find(was_told);
                if let Some(address) =
                    told.map(|member| &*member.address).or(served).filter(|&own| own != decode.member.address)
                {
                    decode.served_by(address);
                }
                set.append(reply_headers);
                Relay::new(head, placed.api, placed.is_streamed, placed.restorer.take())
            }
            None => Relay::new(head, None, false, None),
        };
        let remove = relay.restorer.iter().map(|_| CONTENT_LENGTH.to_string()).collect();
        self.record.iter_mut().for_each(|record| record.answered(relay.status, &head.headers, None));
        self.relay = Some(relay);
        self.say([replies::response_headers(set, remove)]).await
    }

    /// After the body's last chunk, the stream ends unless trailers follow.
    async fn pass_on(&mut self, chunk: Bytes, is_last: bool, ends_stream: bool) -> Result<(), Stop> {
        let relay = self.relay.get_or_insert_with(|| Relay::new(&Head::default(), None, false, None));
        if let Some(placed) = self.placed.as_mut().filter(|_| relay.status.is_success()) {
            placed.route.decode.note_chunk(&chunk);
        }
        self.record.iter_mut().for_each(|record| record.sent(&chunk));
        if relay.look_at(&chunk) {
            self.placed.iter_mut().for_each(|placed| placed.route.decode.first_token());
        }
        if let Some(tracked) = self.tracked.as_mut().filter(|_| relay.status.is_success() && !chunk.is_empty()) {
            tracked.chunk(relay.is_streamed);
        }
        let ready = relay.push(chunk, is_last).filter(|ready| ends_stream || !ready.is_empty());
        // Before the client can hear of the end, and so before its next request.
        if is_last {
            self.complete();
        }
        self.say(ready.into_iter().flat_map(|ready| replies::chunks(ready, ends_stream, Reply::ResponseBody))).await
    }

    async fn say(&self, messages: impl IntoIterator<Item = ProcessingResponse>) -> Result<(), Stop> {
        for message in messages {
            self.outbound.send(message).await?;
        }
        Ok(())
    }

    /// The response has been seen to its end.
    fn complete(&mut self) {
        self.record.take().into_iter().for_each(|mut record| record.completed());
        self.end(true);
    }

    /// Gives back what the request has taken. `is_over` is whether the proxy has shown the reply's end.
    fn end(&mut self, is_over: bool) {
        let (mut placed, tracked) = (self.placed.take(), self.tracked.take());
        if let Some(placed) = &mut placed {
            let (relay, sees_replies) = (self.relay.as_ref(), self.picker.sees_replies.fetch_or(is_over, Relaxed));
            let is_complete = is_over || !sees_replies || relay.is_some_and(Relay::is_complete);
            placed.route.decode.note_reply(relay.map(|relay| relay.status), is_complete);
        }
        if let Some(((mut placed, tracked), relay)) = placed.zip(tracked).zip(self.relay.as_mut()) {
            let ending = relay.ending();
            placed.route.decode.set_ending(ending);
            tracked.answered(relay, ending);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.end(false);
    }
}
