//! What every server does with HTTP itself: bodies, addresses, placement headers and metrics.

pub(crate) mod body;
pub(crate) mod connection;
pub mod kv_routes;
pub(crate) mod metrics;
pub(crate) mod notes;
pub(crate) mod placement;
pub mod series;
