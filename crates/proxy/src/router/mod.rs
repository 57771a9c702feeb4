//! The router as an HTTP proxy.
//!
//! A request is read into a `ClientRequest`. The fleet gives it a `Route` once workers have room for it, and `forward`
//! runs its legs. The reply's body owns the decode leg, and tells it of the first token and of the usage.

mod admin;
mod encode;
mod failover;
mod forward;
mod gateway;
mod labels;
mod request;
mod reset;
mod routes;
mod split;

pub use gateway::{Gateway, GatewayConfig};
pub use labels::{ENCODE_HEADER, MISS_HEADER, PREFILL_HEADER};
