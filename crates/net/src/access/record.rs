//! The record of one request, from its head to the last byte of its reply.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use kvloom_api::{ApiType, REQUEST_ID, RequestNotes, RunningUsage, WORKER_HEADER, sse};
use kvloom_trace::Span;

use super::AccessLog;
use super::line::{Line, Outcome, milliseconds};
use super::tokens::TokenCounter;
use crate::headers::{MISS_HEADER, PREFILL_HEADER};
use crate::keys::Tenant;

/// The status of a request whose client hung up before it had one, as in nginx.
const CLIENT_CLOSED: u16 = 499;
/// Text that a client or a worker chooses is cut to this length.
const MAX_TEXT_BYTES: usize = 256;
/// Probes, scrapers and the live page ask for these all the time.
const POLLED_PATHS: [&str; 5] = ["/health", "/healthz", "/readyz", "/metrics", "/kvloom/live"];
/// The end of a stream of chat or completions. Clients hang up as soon as they have seen it.
const LAST_EVENT: &[u8] = b"data: [DONE]\n\n";

/// Where the check of a request's key leaves its tenant, in the request's extensions.
#[derive(Clone, Default)]
pub(crate) struct TenantSlot(pub Arc<OnceLock<Arc<Tenant>>>);

/// Dropping it writes the log's line, ends the span and counts the tenant's usage, however the request has ended.
#[must_use]
pub struct AccessRecord {
    pub notes: RequestNotes,
    pub(crate) tenant: TenantSlot,
    pub(crate) client: Option<IpAddr>,
    span: Span,
    started: Instant,
    method: Method,
    path: String,
    request_id: Option<String>,
    reply: Option<Reply>,
    outcome: Outcome,
}

struct Reply {
    status: StatusCode,
    worker: Option<String>,
    prefill_worker: Option<String>,
    miss: Option<String>,
    /// Present if it is the successful reply to a POST. Fetching a stored response uses no tokens.
    tokens: Option<TokenCounter>,
    first_token: Option<Duration>,
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// A copy, since a header's value holds on to its connection's whole buffer.
fn header_text(headers: &HeaderMap, name: &HeaderName) -> Option<String> {
    headers.get(name).map(|value| cut(&String::from_utf8_lossy(value.as_bytes())).to_owned())
}

impl AccessRecord {
    /// A POST gets a span, which becomes the parent in `headers`.
    pub fn start(method: &Method, path: &str, headers: &mut HeaderMap) -> Self {
        // Clients choose the path, and a receiver wants few names.
        let name =
            || ApiType::from_path(path).map_or_else(|| method.to_string(), |api| format!("{method} {}", api.path()));
        let is_traced = kvloom_trace::is_on() && method == Method::POST;
        Self {
            notes: RequestNotes::kept(),
            tenant: TenantSlot::default(),
            client: None,
            span: if is_traced { Span::server(name(), headers) } else { Span::default() },
            started: Instant::now(),
            method: method.clone(),
            path: cut(path).to_owned(),
            request_id: header_text(headers, &REQUEST_ID),
            reply: None,
            outcome: Outcome::Cancelled,
        }
    }

    /// Notes the head of the reply.
    pub fn answered(&mut self, status: StatusCode, headers: &HeaderMap, usage: Option<RunningUsage>) {
        self.request_id = header_text(headers, &REQUEST_ID).or(self.request_id.take());
        let has_tokens = status.is_success() && self.method == Method::POST;
        self.reply = Some(Reply {
            status,
            worker: header_text(headers, &WORKER_HEADER),
            prefill_worker: header_text(headers, &PREFILL_HEADER),
            miss: header_text(headers, &MISS_HEADER),
            tokens: has_tokens.then(|| TokenCounter::new(sse::is_stream(headers), usage)),
            first_token: None,
        });
    }

    /// Notes the next chunk of the reply's body.
    pub fn sent(&mut self, chunk: &Bytes) {
        if let Some(Reply { tokens: Some(tokens), first_token, .. }) = &mut self.reply
            && tokens.observe(chunk)
        {
            *first_token = Some(self.started.elapsed());
        }
        if chunk.ends_with(LAST_EVENT) {
            self.completed();
        }
    }

    /// The whole reply has been sent. Until this is called, the client is taken to have hung up.
    pub fn completed(&mut self) {
        if self.outcome == Outcome::Cancelled {
            self.outcome = Outcome::Completed;
        }
    }

    /// The reply's body has broken off.
    pub(super) fn failed(&mut self) {
        self.outcome = Outcome::Failed;
    }
}

impl Drop for AccessRecord {
    fn drop(&mut self) {
        let (notes, tenant) = (self.notes.take(), self.tenant.0.get());
        let status = self.reply.as_ref().map_or(CLIENT_CLOSED, |reply| reply.status.as_u16());
        let is_refused = self.reply.as_ref().is_some_and(|reply| reply.status.is_client_error());
        if self.method != Method::POST && POLLED_PATHS.contains(&self.path.as_str()) && !is_refused {
            return;
        }
        let counter = self.reply.as_mut().and_then(|reply| reply.tokens.as_mut());
        let tokens = counter.map(|counter| counter.finish(notes.estimate)).unwrap_or_default();
        tenant.inspect(|tenant| tenant.count(status, tokens));
        let (reply, trace_id) = (self.reply.as_ref(), self.span.trace_id());
        let line = Line {
            time: SystemTime::now(),
            client: self.client,
            method: cut(self.method.as_str()),
            path: &self.path,
            status,
            outcome: if notes.has_failed { Outcome::Failed } else { self.outcome },
            tenant: tenant.map(|tenant| tenant.name()),
            model: notes.model.as_deref().map(cut),
            tokens,
            ttft_ms: reply.and_then(|reply| reply.first_token).map(milliseconds),
            duration_ms: milliseconds(self.started.elapsed()),
            worker: reply.and_then(|reply| reply.worker.as_deref()).or(notes.worker.as_deref()),
            prefill_worker: reply.and_then(|reply| reply.prefill_worker.as_deref()),
            miss: reply.and_then(|reply| reply.miss.as_deref()),
            request_id: self.request_id.as_deref(),
            trace_id: trace_id.as_deref(),
        };
        AccessLog::get().inspect(|log| log.append(|buffer| line.write(buffer)));
        if self.span.is_recording() {
            line.describe(&mut self.span);
        }
    }
}
