//! The network faces of the router: an HTTP proxy before a fleet of workers, and the server that carries it.
//!
//! Decisions belong to `kvloom-route`. This crate reads requests for it, moves bytes and watches workers' health.
#![forbid(unsafe_code)]

mod base_url;
mod connector;
pub mod coordinator;
pub mod discovery;
pub mod events;
mod fetcher;
mod headers;
mod intake;
mod kube;
mod lifeline;
mod picker;
mod router;
mod server;
mod sidecar;
mod tls;
mod tls_policy;
mod upstream;

pub use base_url::{BaseUrl, BaseUrlError};
pub use kube::{Cluster, Election, KubeError};
pub use kvloom_api::WORKER_HEADER;
pub use lifeline::ReplyTimeouts;
pub use picker::{Picker, PickerError, PickerOptions};
pub use router::{
    ApiKey, ApiKeyError, ENCODE_HEADER, Gateway, GatewayConfig, MISS_HEADER, PREFILL_HEADER, WorkerSpec, require_keys,
};
pub use server::{Timeouts, serve, serve_with};
pub use sidecar::{DnsConfig, ResolveError, Sidecar, SidecarApps, SidecarConfig, SidecarError};
pub use tls::{ServerTls, TlsError, Trust};
pub use tls_policy::TlsPolicy;
pub use upstream::{Dialer, TlsRootsError, Upstream};
