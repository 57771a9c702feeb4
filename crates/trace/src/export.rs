//! Where spans go. Sampling, batching, headers and the resource follow the standard `OTEL_*` variables.

use std::env;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use http::Uri;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{ExporterBuildError, Protocol, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

const GRPC_PORT: u16 = 4317;
const HTTP_PATH: &str = "/v1/traces";
/// How long the last spans may hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static EXPORT: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// An OTLP receiver, and the protocol that it speaks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Collector {
    Grpc(String),
    Http(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("the traces' endpoint must be a URL such as http://HOST:4318/v1/traces or grpc://HOST:4317")]
    Url,
    #[error("the OTLP protocol must be grpc or http/protobuf, not {0:?}")]
    Protocol(String),
    #[error("cannot export traces: {0}")]
    Exporter(#[from] ExporterBuildError),
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether the environment asks for gRPC, if it names a protocol.
fn wants_grpc() -> Result<Option<bool>, ExportError> {
    let named = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL").or_else(|| variable("OTEL_EXPORTER_OTLP_PROTOCOL"));
    match named.as_deref() {
        None => Ok(None),
        Some("grpc") => Ok(Some(true)),
        Some("http/protobuf") => Ok(Some(false)),
        Some(other) => Err(ExportError::Protocol(other.to_owned())),
    }
}

/// The scheme `grpc://` decides the protocol, then the environment, then whether the port is OTLP's usual one for gRPC.
impl FromStr for Collector {
    type Err = ExportError;

    fn from_str(url: &str) -> Result<Self, ExportError> {
        let uri = url.parse::<Uri>().map_err(|_| ExportError::Url)?;
        let authority = uri.authority().ok_or(ExportError::Url)?;
        match uri.scheme_str() {
            Some("grpc") => Ok(Self::Grpc(format!("http://{authority}"))),
            Some(scheme @ ("http" | "https")) => Ok(match wants_grpc()?.unwrap_or(uri.port_u16() == Some(GRPC_PORT)) {
                true => Self::Grpc(format!("{scheme}://{authority}")),
                false if uri.path() == "/" => Self::Http(format!("{scheme}://{authority}{HTTP_PATH}")),
                false => Self::Http(url.to_owned()),
            }),
            _ => Err(ExportError::Url),
        }
    }
}

impl Collector {
    /// The receiver that the standard variables name. As in llm-d, it speaks gRPC unless they name another protocol.
    pub fn from_env() -> Result<Option<Self>, ExportError> {
        let base = variable("OTEL_EXPORTER_OTLP_ENDPOINT");
        let own = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT");
        let is_off = variable("OTEL_TRACES_EXPORTER").is_some_and(|exporter| exporter != "otlp");
        let Some(url) = own.clone().or(base).filter(|_| !is_off) else { return Ok(None) };
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        Ok(Some(match (wants_grpc()?, own) {
            (None | Some(true), _) => Self::Grpc(url),
            (Some(false), Some(_)) => Self::Http(url),
            (Some(false), None) => Self::Http(format!("{}{HTTP_PATH}", url.trim_end_matches('/'))),
        }))
    }

    fn exporter(&self) -> Result<SpanExporter, ExporterBuildError> {
        match self {
            Self::Http(url) => {
                SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary).with_endpoint(url).build()
            }
            Self::Grpc(url) => {
                let builder = SpanExporter::builder().with_tonic().with_endpoint(url);
                match url.starts_with("https:") {
                    true => builder.with_tls_config(ClientTlsConfig::new().with_native_roots()).build(),
                    false => builder.build(),
                }
            }
        }
    }
}

/// Turns spans on for the whole process, as those of `service` unless `OTEL_SERVICE_NAME` names another. Only the first
/// call counts. It must be made within a Tokio runtime. A receiver that is slow or down costs spans, and delays nothing.
pub fn export_to(collector: &Collector, service: &str) -> Result<(), ExportError> {
    let service = variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned());
    let resource = Resource::builder().with_service_name(service).build();
    let provider =
        SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(collector.exporter()?).build();
    let tracer = provider.tracer("kvloom");
    _ = EXPORT.set((provider, tracer));
    Ok(())
}

pub fn is_on() -> bool {
    tracer().is_some()
}

pub(crate) fn tracer() -> Option<&'static SdkTracer> {
    EXPORT.get().map(|(_, tracer)| tracer)
}

/// Sends the spans that have ended, and stops the export. It blocks, and the runtime must still be running.
pub fn flush() {
    EXPORT.get().inspect(|(provider, _)| _ = provider.shutdown_with_timeout(FLUSH_TIMEOUT));
}
