//! The router as an HTTP proxy.
//!
//! A request is read into a `Call`, gets a `Ticket` from the `Fleet` once a worker has room for it, and is sent by
//! `forward`. The reply's body owns the ticket, and tells it of the first token and of the usage.

mod admin;
mod auth;
pub(crate) mod body;
pub(crate) mod call;
mod config;
mod encode;
mod explain;
mod failover;
pub(crate) mod fleet;
mod forward;
mod health;
mod live;
mod metrics;
mod pool;
mod precise;
pub(crate) mod prompt;
mod proxy;
mod ranks;
mod refusal;
pub(crate) mod scrape;
mod spans;
mod split;
mod ticket;
mod usage;

pub use auth::{ApiKey, ApiKeyError, require_keys};
pub use config::{GatewayConfig, WorkerSpec};
pub use encode::ENCODE_HEADER;
pub use forward::MISS_HEADER;
pub use proxy::Gateway;
pub use split::PREFILL_HEADER;
