//! Spans, and the W3C trace context that links them.

use std::borrow::Cow;
use std::ops::Range;
use std::time::{Instant, SystemTime};

use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use crate::export::{is_on, tracer};

/// A span that ends when it is dropped. It is empty while traces are off.
#[derive(Debug, Default)]
#[must_use]
pub struct Span(Option<Box<opentelemetry_sdk::trace::Span>>);

fn context_in(headers: &HeaderMap) -> Context {
    TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers))
}

impl Span {
    /// The handling of a request. It continues the trace in `headers` or starts one, and becomes their parent.
    pub fn server(name: impl Into<Cow<'static, str>>, headers: &mut HeaderMap) -> Self {
        Self::start(name.into(), SpanKind::Server, headers).made_parent_in(headers)
    }

    /// A call to another service, for a request that has a trace. It becomes the parent in the call's `headers`.
    pub fn client(name: &'static str, headers: &mut HeaderMap) -> Self {
        Self::within_trace(name, SpanKind::Client, headers).made_parent_in(headers)
    }

    /// A step in this process, for a request that has a trace.
    pub fn step(name: &'static str, headers: &HeaderMap) -> Self {
        Self::within_trace(name, SpanKind::Internal, headers)
    }

    fn within_trace(name: &'static str, kind: SpanKind, headers: &HeaderMap) -> Self {
        Parent::of(headers).map_or_else(Self::default, |_| Self::start(name.into(), kind, headers))
    }

    fn start(name: Cow<'static, str>, kind: SpanKind, headers: &HeaderMap) -> Self {
        let start =
            |tracer| SpanBuilder::from_name(name).with_kind(kind).start_with_context(tracer, &context_in(headers));
        Self(tracer().map(start).map(Box::new))
    }

    fn made_parent_in(self, headers: &mut HeaderMap) -> Self {
        if let Some(span) = &self.0 {
            let context = Context::new().with_remote_span_context(span.span_context().clone());
            TraceContextPropagator::new().inject_context(&context, &mut HeaderInjector(headers));
        }
        self
    }

    /// Whether the span will be exported, which it is not if traces are off or its trace is not sampled.
    pub fn is_recording(&self) -> bool {
        self.0.as_ref().is_some_and(|span| span.is_recording())
    }

    /// In hexadecimal, if the span will be exported.
    pub fn trace_id(&self) -> Option<String> {
        self.0.as_ref().filter(|span| span.is_recording()).map(|span| span.span_context().trace_id().to_string())
    }

    pub fn set_text(&mut self, key: &'static str, text: &str) {
        self.0.iter_mut().for_each(|span| span.set_attribute(KeyValue::new(key, text.to_owned())));
    }

    pub fn set_count(&mut self, key: &'static str, count: u64) {
        self.0.iter_mut().for_each(|span| span.set_attribute(counted(key, count)));
    }

    /// Marks the span as an error. The cause is fixed text, so that it can hold nothing of a request.
    pub fn fail(&mut self, cause: &'static str) {
        self.0.iter_mut().for_each(|span| span.set_status(Status::error(cause)));
    }
}

fn counted(key: &'static str, count: u64) -> KeyValue {
    KeyValue::new(key, i64::try_from(count).unwrap_or(i64::MAX))
}

/// The span that a request came from, under which steps can be recorded after they have happened.
#[derive(Clone, Copy, Debug)]
pub struct Parent(TraceId, SpanId, TraceFlags);

impl Parent {
    /// `None` if traces are off, or `headers` name no span.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let context = is_on().then(|| context_in(headers))?;
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| Self(ids.trace_id(), ids.span_id(), ids.trace_flags()))
    }

    /// Records a step that took the time `during`.
    pub fn record(self, name: &'static str, during: Range<Instant>, counts: &[(&'static str, usize)]) {
        let Some(tracer) = tracer() else { return };
        let parent = SpanContext::new(self.0, self.1, self.2, true, TraceState::NONE);
        let (now, wall_now) = (Instant::now(), SystemTime::now());
        let [start, end] = [during.start, during.end].map(|time| wall_now - now.saturating_duration_since(time));
        SpanBuilder::from_name(name)
            .with_start_time(start)
            .with_attributes(counts.iter().map(|&(key, count)| counted(key, count as u64)))
            .start_with_context(tracer, &Context::new().with_remote_span_context(parent))
            .end_with_timestamp(end);
    }
}
