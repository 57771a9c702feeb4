//! Which endpoint stores each response of the Responses API.

use lru::LruCache;
use xxhash_rust::xxh3::xxh3_128;

use crate::EndpointId;

/// With more responses than this, the oldest is forgotten.
const MAX_RESPONSES: usize = 1 << 18;

/// A hash of a stored response's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct ResponseId(pub(crate) u128);

impl ResponseId {
    pub fn new(id: &[u8]) -> Self {
        Self(xxh3_128(id))
    }
}

#[derive(Debug)]
pub(crate) struct Holders(LruCache<ResponseId, EndpointId>);

impl Default for Holders {
    fn default() -> Self {
        Self(LruCache::unbounded())
    }
}

impl Holders {
    pub(crate) fn insert(&mut self, response: ResponseId, holder: EndpointId) {
        self.0.put(response, holder);
        if self.0.len() > MAX_RESPONSES {
            self.0.pop_lru();
        }
    }

    /// Adds a response that another replica recaps, as older than all that are known.
    pub(crate) fn adopt(&mut self, response: ResponseId, holder: EndpointId) {
        if self.0.len() < MAX_RESPONSES && !self.0.contains(&response) {
            self.0.put(response, holder);
            self.0.demote(&response);
        }
    }

    /// Newest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ResponseId, EndpointId)> {
        self.0.iter().map(|(&response, &holder)| (response, holder))
    }

    pub(crate) fn get(&self, response: ResponseId) -> Option<EndpointId> {
        self.0.peek(&response).copied()
    }
}
