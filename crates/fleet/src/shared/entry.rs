//! One entry of the stream: a checksum of the rest, its author, its kind, and then its body in postcard's format.

use kvloom_route::{ReplicaId, Update};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::orders::Order;

const CHECKSUM_BYTES: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    News,
    /// The first entry of a checkpoint. All before it is about to be trimmed.
    CheckpointStart,
    CheckpointPart,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Body {
    pub orders: Vec<Order>,
    pub updates: Vec<Update>,
}

impl From<Vec<Update>> for Body {
    fn from(updates: Vec<Update>) -> Self {
        Self { orders: Vec::new(), updates }
    }
}

pub(super) fn encode(author: ReplicaId, kind: Kind, body: &Body) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64 + body.updates.iter().map(Update::bytes).sum::<usize>());
    bytes.resize(CHECKSUM_BYTES, 0);
    let mut bytes = postcard::to_extend(&(author, kind, body), bytes).expect("all lengths are known");
    let (checksum, rest) = bytes.split_at_mut(CHECKSUM_BYTES);
    checksum.copy_from_slice(&xxh3_64(rest).to_le_bytes());
    bytes
}

/// `None` if the entry is malformed. The body of one that `reader` wrote itself is left unread.
pub(super) fn decode(bytes: &[u8], reader: ReplicaId) -> Option<(ReplicaId, Kind, Option<Body>)> {
    let (checksum, rest) = bytes.split_first_chunk::<CHECKSUM_BYTES>()?;
    let ((author, kind), body) = postcard::take_from_bytes(rest).ok()?;
    if author == reader {
        return Some((author, kind, None));
    }
    (xxh3_64(rest).to_le_bytes() == *checksum).then_some(())?;
    Some((author, kind, Some(postcard::from_bytes(body).ok()?)))
}
