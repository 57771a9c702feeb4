//! Watches a successful reply pass through a proxy.

use bytes::Bytes;
use memchr::memmem;

use super::first_token::ends_prefill;
use super::member::UsageMember;
use super::reported::{ReportedUsage, may_have_usage};
use crate::reply::sse::{self, Splitter};

/// How the last event of a stream ends, in every API but Responses. Comparing these spares parsing each event.
const LAST_BYTES: [&[u8]; 2] = [b"[DONE]", br#""message_stop"}"#];
/// The types of the last event of a Responses stream, which has the usage.
const LAST_TYPES: [&[u8]; 2] = [br#""response.completed""#, br#""response.incomplete""#];

/// Learns a reply's first token and its usage from its chunks, wherever they are cut and whichever API it speaks.
#[derive(Debug)]
pub struct ReplyObserver(Reply);

#[derive(Debug)]
enum Reply {
    Whole { member: UsageMember, has_begun: bool, usage: Option<ReportedUsage> },
    Stream(Stream),
}

#[derive(Debug, Default)]
struct Stream {
    splitter: Splitter,
    has_first_token: bool,
    has_last_event: bool,
    first_usage: Option<ReportedUsage>,
    /// The latest event after the first usage that may have one. Every event can, so only the last is parsed.
    latest_usage: Vec<u8>,
}

impl ReplyObserver {
    /// For a reply that is an event stream, or else one JSON object.
    pub fn new(is_stream: bool) -> Self {
        Self(match is_stream {
            true => Reply::Stream(Stream::default()),
            false => Reply::Whole { member: UsageMember::default(), has_begun: false, usage: None },
        })
    }

    /// Returns true once: for the chunk that completes a stream's first token, or that begins a whole reply.
    pub fn observe(&mut self, chunk: &Bytes) -> bool {
        match &mut self.0 {
            Reply::Whole { member, has_begun, usage } => {
                *usage = member.push(chunk).or(*usage);
                !chunk.is_empty() && !std::mem::replace(has_begun, true)
            }
            Reply::Stream(stream) => {
                let batch = stream.splitter.push_lenient(chunk.clone());
                stream.observe(&batch)
            }
        }
    }

    /// Whether the worker has generated all of the reply. A client may hang up then, before the body's end.
    pub fn is_complete(&self) -> bool {
        match &self.0 {
            Reply::Whole { has_begun, .. } => *has_begun,
            Reply::Stream(stream) => stream.has_last_event,
        }
    }

    /// Call when the reply has ended or was dropped. `None` if it never showed that its prompt was computed. A count
    /// that it did not report is `None` within the usage.
    pub fn finish(&mut self) -> Option<ReportedUsage> {
        match &mut self.0 {
            Reply::Whole { has_begun, usage, .. } => has_begun.then(|| usage.unwrap_or_default()),
            Reply::Stream(stream) => {
                let last_event = stream.splitter.finish();
                stream.observe(&last_event);
                let latest = ReportedUsage::read(&stream.latest_usage).unwrap_or_default();
                stream.has_first_token.then(|| stream.first_usage.unwrap_or_default().updated(latest))
            }
        }
    }
}

impl Stream {
    fn observe(&mut self, batch: &[u8]) -> bool {
        self.has_last_event |= LAST_BYTES.iter().any(|end| batch.trim_ascii_end().ends_with(end));
        if may_have_usage(batch) {
            for data in sse::data(batch).filter(|data| may_have_usage(data)) {
                self.has_last_event |= LAST_TYPES.iter().any(|kind| memmem::find(data, kind).is_some());
                match self.first_usage {
                    None => self.first_usage = ReportedUsage::read(data),
                    Some(_) => data.clone_into(&mut self.latest_usage),
                }
            }
        }
        let is_first_token = !self.has_first_token && sse::data(batch).any(ends_prefill);
        self.has_first_token |= is_first_token;
        is_first_token
    }
}
