//! `offloading`: workers fetch KV from each other's peer-to-peer tier.
//!
//! The legs go in turn. A fetch has a fixed deadline, and one sent early would spend it on the prefill worker's queue.

use std::ops::Range;

use serde::Serialize;
use uuid::Uuid;

use crate::prefill::Legs;
use crate::{Address, Call};

/// Where the workers' peer-to-peer tiers listen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct P2pPorts {
    /// The port of rank 0's tier. Rank R has this port + R.
    pub first: u16,
    /// The ports on which a host's ranks serve HTTP. A worker on any other is taken for rank 0.
    pub serving: Range<u32>,
}

/// A tier to fetch from, and the name of the fetch.
#[derive(Serialize)]
pub(crate) struct Peer {
    kv_request_id: String,
    remote_host: String,
    remote_port: u32,
}

#[derive(Serialize)]
struct Fetcher<'a> {
    kv_request_id: &'a str,
}

#[derive(Default, Serialize)]
struct Params<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_decoder: Option<Fetcher<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_prefiller: Option<Peer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_kv_source: Option<Peer>,
}

impl P2pPorts {
    pub(crate) fn peer(&self, worker: &Address) -> Peer {
        let port = worker.port.map(u32::from).filter(|port| self.serving.contains(port));
        let remote_port = u32::from(self.first) + port.map_or(0, |port| port - self.serving.start);
        Peer { kv_request_id: Uuid::new_v4().to_string(), remote_host: worker.host.clone(), remote_port }
    }
}

pub(crate) fn legs(call: Call, prefiller: Peer, remote_kv_source: Option<Peer>) -> Legs {
    let remote_decoder = Some(Fetcher { kv_request_id: &prefiller.kv_request_id });
    Legs {
        prefill: call.capped().with_transfer(Params { remote_decoder, remote_kv_source, ..Params::default() }),
        decode: call.with_transfer(Params { remote_prefiller: Some(prefiller), ..Params::default() }),
    }
}

/// An unsplit request whose worker first fetches what `source` has of the prompt.
pub(crate) fn pulling(call: Call, source: Peer) -> Call {
    call.with_transfer(Params { remote_kv_source: Some(source), ..Params::default() })
}
