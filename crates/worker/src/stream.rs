//! A streamed reply: its events, and pings while it has none.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use kvloom_api::{Header, Reply, RunningUsage, StreamEvent};
use tokio::time::{Instant, timeout_at};

use crate::State;
use crate::generate::Job;

/// The body owns the job, so a client that hangs up stops it.
pub(crate) fn reply(state: Arc<State>, job: Job, reply: Box<dyn Reply>, header: Header) -> Response {
    // As a stream, the job keeps its place while a ping is sent.
    let running = RunningUsage::default();
    let outputs = stream::unfold((job, running.clone()), async |(mut job, running)| {
        let next = job.next().await;
        running.set(job.usage());
        let usage = matches!(next, Ok(None)).then(|| job.usage());
        Some(((next, usage.unwrap_or_default()), (job, running)))
    });
    let steps = state.engine.stats().steps;
    let batches = stream::unfold(Some((outputs.boxed(), reply, header, state, steps)), async |open| {
        let (mut outputs, mut reply, header, state, mut steps) = open?;
        let mut due = Instant::now() + state.options.ping_interval;
        let events = loop {
            match timeout_at(due, outputs.next()).await {
                Ok(next) => match next? {
                    (Ok(Some(output)), _) => match named(reply.chunks(&header, output)) {
                        events if events.is_empty() => {}
                        events => break events,
                    },
                    (ending, usage) => return Some((named(reply.close(&header, ending.map(|_| usage))), None)),
                },
                // An engine that is stuck stays silent, so that a proxy's timeouts still find it out.
                Err(_) if std::mem::replace(&mut steps, state.engine.stats().steps) == steps => {
                    due = Instant::now() + state.options.ping_interval;
                }
                Err(_) => break ping(reply.ping(&header)),
            }
        };
        Some((events, Some((outputs, reply, header, state, steps))))
    });
    (Extension(running), Sse::new(batches.flat_map(stream::iter).map(Ok::<_, Infallible>))).into_response()
}

fn ping(events: Vec<StreamEvent>) -> Vec<Event> {
    if events.is_empty() { vec![Event::default().comment("ping")] } else { named(events) }
}

fn named(events: Vec<StreamEvent>) -> Vec<Event> {
    let event =
        |StreamEvent { name, data }| name.map_or_else(Event::default, |name| Event::default().event(name)).data(data);
    events.into_iter().map(event).collect()
}
