//! Encoder outputs, up to a number of bytes. The least recently used go first.

use lru::LruCache;

use super::embeddings::{Embeddings, ImageHash};

pub(super) struct Cache {
    entries: LruCache<ImageHash, Embeddings>,
    bytes: u64,
    limit: u64,
}

impl Cache {
    pub(super) fn new(limit: u64) -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0, limit }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&mut self, hash: &ImageHash) -> Option<Embeddings> {
        self.entries.get(hash).cloned()
    }

    /// Embeddings that could never fit evict nothing.
    pub(super) fn insert(&mut self, hash: ImageHash, embeddings: Embeddings) {
        let size = |embeddings: &Embeddings| embeddings.byte_len() as u64;
        if size(&embeddings) > self.limit {
            return;
        }
        self.bytes += size(&embeddings);
        self.bytes -= self.entries.put(hash, embeddings).as_ref().map_or(0, size);
        while self.bytes > self.limit
            && let Some((_, evicted)) = self.entries.pop_lru()
        {
            self.bytes -= size(&evicted);
        }
    }
}
