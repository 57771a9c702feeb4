//! A peer that has part of a prompt cached, as the worker that computes the prompt is told of it.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use kvloom_api::JsonObject;
use kvloom_api::kv_routes::{SOURCE_PARAM, TICKETS, Ticket};
use serde::Serialize;

use crate::call::TRANSFER_PARAMS;
use crate::connectors::offloading::Peer;
use crate::{Link, reply};

/// The request waits for this, and a live engine answers at once, however busy it is.
const TICKET_TIMEOUT: Duration = Duration::from_secs(1);

/// The `remote_kv_source` of a leg's transfer parameters.
#[derive(Clone, Debug, Serialize)]
pub struct Source(Kind);

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum Kind {
    /// vLLM's peer-to-peer tier.
    Tier(Peer),
    /// A kvloom engine's KV port.
    Engine(Ticket),
}

impl Source {
    pub(crate) fn tier(peer: Peer) -> Self {
        Self(Kind::Tier(peer))
    }

    /// Asks a kvloom engine for a ticket to its cache, with the key in a leg's `headers`. `None` if it gives none in
    /// time, which leaves the prompt to be computed.
    pub async fn engine(holder: &dyn Link, headers: &HeaderMap) -> Option<Self> {
        let ask = async {
            let request = with_key(Request::post(TICKETS), headers);
            let reply = holder.send(request).await.map_err(|error| error.to_string())?;
            let reply = reply::whole(reply).await.map_err(|error| error.to_string())?;
            serde_json::from_slice::<Ticket>(reply.body()).map_err(|_| format!("it answered {}", reply.status()))
        };
        let ticket = tokio::time::timeout(TICKET_TIMEOUT, ask).await.unwrap_or_else(|_| Err("it timed out".into()));
        let mut ticket =
            ticket.inspect_err(|cause| tracing::warn!("cannot pull from {}: {cause}", holder.address())).ok()?;
        ticket.remote_host.get_or_insert_with(|| holder.address().host);
        Some(Self(Kind::Engine(ticket)))
    }

    /// `body` with this source among its transfer parameters. `None` if it is no JSON object.
    pub fn added_to(&self, body: Bytes) -> Option<Bytes> {
        let mut body = JsonObject::parse(body).ok()?;
        body.edit(TRANSFER_PARAMS, |params| params.set(SOURCE_PARAM, self));
        Some(body.to_bytes())
    }
}

/// A request with no body, which shows a worker the API key that is in a leg's `headers`, and nothing else of them.
pub fn with_key(request: http::request::Builder, headers: &HeaderMap) -> Request<Bytes> {
    let keys = ["authorization", "x-api-key"].map(|name| Some((name, headers.get(name)?)));
    let request = keys.into_iter().flatten().fold(request, |request, (name, key)| request.header(name, key));
    request.body(Bytes::new()).expect("the path is fixed, and the headers were a request's")
}
