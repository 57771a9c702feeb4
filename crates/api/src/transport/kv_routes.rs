//! The routes and headers by which a router has kvloom engines pull KV from each other. None of them is for clients.

use http::HeaderName;
use serde::{Deserialize, Serialize};

/// Answers with a [`Ticket`].
pub const TICKETS: &str = "/kvloom/kv/tickets";
/// Lists cached chains, each with a [`Ticket`] as its grant.
pub const OFFERS: &str = "/kvloom/kv/offers";
/// Has the engine pull a chain that another has offered.
pub const PULLS: &str = "/kvloom/kv/pulls";
/// Tells an engine that is stopping that its cache has been handed over.
pub const DONE: &str = "/kvloom/kv/done";

/// Empties an engine's cache. It is vLLM's route, which a router has too.
pub const RESET: &str = "/reset_prefix_cache";

/// On a request: the router's label for the KV that the request leaves in the cache.
pub const PREFIX_HEADER: HeaderName = HeaderName::from_static("x-kvloom-prefix");
/// On each response of an engine that has been told to stop and waits to hand its cache over.
pub const DRAINING_HEADER: HeaderName = HeaderName::from_static("x-kvloom-draining");
/// Endpoint pickers set this on each request that they place, so it marks a client's.
pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";

/// The member of `kv_transfer_params` that names a peer to pull from.
pub const SOURCE_PARAM: &str = "remote_kv_source";

/// Whether `path` is one of these routes, or would be after a gateway had removed a prefix.
pub fn has_path(path: &str) -> bool {
    path.contains("/kvloom/kv/")
}

/// Admits its holder to an engine's KV port. vLLM ignores it as a source, since it has no `kv_request_id`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ticket {
    /// `None` if the engine listens on every interface, and leaves the choice to whoever reached it.
    pub remote_host: Option<String>,
    pub remote_port: u16,
    pub kvloom_ticket: String,
}
