//! The HTTP faces: the router, llm-d's sidecar and its coordinator.
//!
//! Decisions belong to `kvloom-route`, and workers to `kvloom-fleet`. This crate moves requests' bytes.
#![forbid(unsafe_code)]

pub mod coordinator;
mod router;
mod sidecar;
mod timer;

pub use router::{ENCODE_HEADER, Gateway, GatewayConfig, MISS_HEADER, PREFILL_HEADER};
pub use sidecar::{DnsConfig, ResolveError, Sidecar, SidecarApps, SidecarConfig, SidecarError};
