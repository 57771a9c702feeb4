//! One line of the access log.

use std::io;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use kvloom_trace::Span;
use serde::{Serialize, Serializer};
use serde_json::ser::Formatter;

use super::TokenCounts;

/// How a request ended.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    /// The whole reply was sent, whatever its status.
    Completed,
    /// The client hung up first.
    Cancelled,
    /// The reply broke off after its status had been sent.
    Failed,
}

#[derive(Serialize)]
pub(super) struct Line<'a> {
    #[serde(serialize_with = "timestamp")]
    pub time: SystemTime,
    pub client: Option<IpAddr>,
    pub method: &'a str,
    pub path: &'a str,
    pub status: u16,
    pub outcome: Outcome,
    pub tenant: Option<&'a str>,
    pub model: Option<&'a str>,
    #[serde(flatten)]
    pub tokens: TokenCounts,
    pub ttft_ms: Option<f64>,
    pub duration_ms: f64,
    pub worker: Option<&'a str>,
    pub prefill_worker: Option<&'a str>,
    pub miss: Option<&'a str>,
    pub request_id: Option<&'a str>,
    pub trace_id: Option<&'a str>,
}

fn timestamp<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}

/// To the microsecond.
pub(super) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

impl Line<'_> {
    pub(super) fn write(&self, buffer: &mut Vec<u8>) {
        let written = self.serialize(&mut serde_json::Serializer::with_formatter(buffer, OneLine));
        written.expect("a line is plain data, and a vector takes any bytes");
    }

    /// Says the same in the names of OpenTelemetry's conventions, where those have one.
    pub(super) fn describe(&self, span: &mut Span) {
        let texts = [
            ("http.request.method", Some(self.method)),
            ("url.path", Some(self.path)),
            ("gen_ai.request.model", self.model),
            ("gen_ai.request.id", self.request_id),
            ("kvloom.tenant", self.tenant),
            ("kvloom.worker", self.worker),
            ("kvloom.prefill_worker", self.prefill_worker),
            ("kvloom.miss", self.miss),
            ("kvloom.cancelled", (self.outcome == Outcome::Cancelled).then_some("true")),
        ];
        texts.into_iter().filter_map(|(key, text)| Some((key, text?))).for_each(|(key, text)| span.set_text(key, text));
        let reported = Some(self.tokens).filter(|tokens| !tokens.estimated).unwrap_or_default();
        let counts = [
            ("http.response.status_code", Some(self.status.into())),
            ("gen_ai.usage.input_tokens", reported.prompt_tokens),
            ("gen_ai.usage.cache_read.input_tokens", reported.cached_tokens),
            ("gen_ai.usage.output_tokens", reported.completion_tokens),
        ];
        counts.into_iter().filter_map(|(key, n)| Some((key, n?))).for_each(|(key, n)| span.set_count(key, n));
        if self.outcome == Outcome::Failed {
            span.fail("the reply broke off");
        } else if self.status >= 500 {
            span.fail("the status is a server error");
        }
    }
}

/// JSON lets a string hold characters that some readers take for the end of a line, and terminals for commands.
struct OneLine;

impl Formatter for OneLine {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.bytes().all(|byte| byte < 0x7f) {
            return writer.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|c| match c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') {
            true => write!(writer, "\\u{:04x}", u32::from(c)),
            false => write!(writer, "{c}"),
        })
    }
}
