//! The metrics of requests and their replies.

use kvloom_api::series::{By, counts_to, latencies, latencies_to, prompt_tokens, request_sizes};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Metric;

use super::names::{Names, Twin};

const TOKEN_TIMES: [f64; 18] =
    [0.0005, 0.00205, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0];
const LONG_TOKEN_TIMES: [f64; 17] =
    [1.5, 2.0, 3.0, 4.5, 6.0, 12.0, 18.0, 24.0, 30.0, 36.0, 48.0, 60.0, 90.0, 120.0, 180.0, 270.0, 360.0];
const CHUNK_GAPS: [f64; 15] = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 2.0];
const NORMALIZED_TIMES: [f64; 13] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0];

pub(super) struct RequestMetrics {
    pub placed: Twin<Counter>,
    pub errors: Twin<Counter>,
    pub running: Twin<Gauge>,
    pub decisions: By<Counter>,
    pub duration: Twin<Histogram>,
    pub request_bytes: Twin<Histogram>,
    pub response_bytes: Twin<Histogram>,
    pub input_tokens: Twin<Histogram>,
    pub output_tokens: Twin<Histogram>,
    pub cached_tokens: By<Histogram>,
    pub ttft: By<Histogram>,
    pub tpot: By<Histogram>,
    pub normalized_tpot: By<Histogram>,
    pub chunk_gaps: By<Histogram>,
    pub predicted_ttft: By<Histogram>,
    pub predicted_tpot: By<Histogram>,
    pub slo_violations: By<Counter>,
}

fn twin<M>(names: &mut Names, [name, older]: [&str; 2], help: &str, new: fn() -> M) -> Twin<M>
where
    By<M>: Metric,
{
    names.twin(name, &format!("inference_objective_{older}"), help, new)
}

impl RequestMetrics {
    pub(super) fn new(names: &mut Names) -> Self {
        Self {
            placed: twin(names, ["request"; 2], "Requests that were placed", Counter::default),
            errors: twin(names, ["request_error"; 2], "Requests that failed", Counter::default),
            running: twin(names, ["request_running", "running_requests"], "Requests in flight", Gauge::default),
            decisions: names.family_of_both(
                "disagg_decision",
                "llm_d_inference_scheduler",
                "Requests, by their stages",
                Counter::default,
            ),
            duration: twin(names, ["request_duration_seconds"; 2], "Time to the last byte", latencies),
            request_bytes: twin(names, ["request_size_bytes", "request_sizes"], "Bytes of requests", request_sizes),
            response_bytes: twin(names, ["response_size_bytes", "response_sizes"], "Bytes of replies", || {
                counts_to(65_536.0)
            }),
            input_tokens: twin(names, ["request_input_tokens", "input_tokens"], "Prompt tokens", prompt_tokens),
            output_tokens: twin(names, ["request_output_tokens", "output_tokens"], "Generated tokens", || {
                counts_to(8192.0)
            }),
            cached_tokens: names.family("request_cached_tokens", "Prompt tokens that were cached", prompt_tokens),
            ttft: names
                .family("request_ttft_seconds", "Time to the first byte of a reply's body", || latencies_to(120.0)),
            tpot: names.family("request_streaming_tpot_seconds", "A stream's time per token after the first", || {
                Histogram::new(TOKEN_TIMES.into_iter().chain([2.0]))
            }),
            normalized_tpot: names.family("request_ntpot_seconds", "A request's duration per generated token", || {
                Histogram::new(NORMALIZED_TIMES)
            }),
            chunk_gaps: names.family("request_streaming_itl_seconds", "Time between two chunks of a stream", || {
                Histogram::new(CHUNK_GAPS)
            }),
            predicted_ttft: names.family("request_predicted_ttft_seconds", "Predicted time to first token", latencies),
            predicted_tpot: names.family("request_predicted_tpot_seconds", "Predicted time per later token", || {
                Histogram::new(TOKEN_TIMES.into_iter().chain(LONG_TOKEN_TIMES))
            }),
            slo_violations: names.family("request_slo_violation", "Missed latency objectives", Counter::default),
        }
    }
}
