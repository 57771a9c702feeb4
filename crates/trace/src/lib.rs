//! OpenTelemetry spans, and their export over OTLP. Until [`export_to`] is called, a span costs one branch.
//!
//! A request's place in its trace travels in its `traceparent` header, also between the parts of one process. Spans hold
//! only the attributes that callers set: the log's events never enter them.
#![forbid(unsafe_code)]

mod export;
mod span;

pub use export::{Collector, ExportError, export_to, flush, is_on};
pub use span::{Parent, Span};

/// The header that names a request's trace and its parent span.
pub const TRACEPARENT: &str = "traceparent";
