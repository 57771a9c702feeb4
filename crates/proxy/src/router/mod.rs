//! The router as an HTTP proxy.
//!
//! A request is read into a `Call`, gets a `Ticket` from the `Fleet` once a worker has room for it, and is sent by
//! `forward`. The reply's body owns the ticket, and tells it of the first token and of the usage.

mod admin;
mod auth;
pub(crate) mod call;
mod config;
mod encode;
mod explain;
mod failover;
mod forward;
mod health;
mod live;
mod pool;
mod precise;
mod proxy;
mod ranks;
mod refusal;
mod split;

pub use config::GatewayConfig;
pub use encode::ENCODE_HEADER;
pub use forward::MISS_HEADER;
pub use proxy::Gateway;
pub use split::PREFILL_HEADER;
