//! `offloading`: workers fetch KV from each other's peer-to-peer tier.
//!
//! The legs go in turn. A fetch has a fixed deadline, and one sent early would spend it on the prefill worker's queue.

use std::ops::Range;

use serde::Serialize;
use uuid::Uuid;

use crate::prefill::Legs;
use crate::{Address, Call, Source};

/// Where the workers' peer-to-peer tiers listen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct P2pPorts {
    /// The port of rank 0's tier. Rank R has this port + R.
    pub first: u16,
    /// The ports on which a host's ranks serve HTTP. A worker on any other is taken for rank 0.
    pub serving: Range<u32>,
}

/// A tier to fetch from, and the name of the fetch.
#[derive(Clone, Debug, Serialize)]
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
    remote_kv_source: Option<Source>,
}

impl P2pPorts {
    /// Without a `rank`, the worker's HTTP port tells it.
    pub(crate) fn peer(&self, worker: &Address, rank: Option<usize>) -> Peer {
        let port = worker.port.map(u32::from).filter(|port| self.serving.contains(port));
        let rank = rank.map(|rank| rank as u32).or(port.map(|port| port - self.serving.start));
        let remote_port = u32::from(self.first) + rank.unwrap_or(0);
        Peer { kv_request_id: Uuid::new_v4().to_string(), remote_host: worker.host.clone(), remote_port }
    }
}

pub(crate) fn legs(call: Call, prefiller: Peer, remote_kv_source: Option<Source>) -> Legs {
    let remote_decoder = Some(Fetcher { kv_request_id: &prefiller.kv_request_id });
    Legs {
        prefill: call.capped().with_transfer(Params { remote_decoder, remote_kv_source, ..Params::default() }),
        decode: call.with_transfer(Params { remote_prefiller: Some(prefiller), ..Params::default() }),
    }
}

/// An unsplit request whose worker first fetches what `source` has of the prompt.
pub(crate) fn pulling(call: Call, source: Source) -> Call {
    call.with_transfer(Params { remote_kv_source: Some(source), ..Params::default() })
}
