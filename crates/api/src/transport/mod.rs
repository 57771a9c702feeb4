//! What every server does with HTTP itself: bodies, addresses, placement headers and the metrics page.

pub(crate) mod body;
pub(crate) mod connection;
pub mod kv_routes;
pub(crate) mod metrics;
pub(crate) mod placement;
