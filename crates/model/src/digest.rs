//! A name for a model's content, by which KV is kept apart from any other model's. Stored KV is filed under it, so a
//! change to how it is computed makes that KV unreachable.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A sum of hashes, so that threads can add the parts in any order.
#[derive(Default)]
pub(crate) struct Digest(AtomicU64);

impl Digest {
    /// Each part needs a `place` of its own.
    pub(crate) fn add<T: bytemuck::Pod>(&self, place: &[u8], part: &[T]) {
        self.0.fetch_add(xxh3_64_with_seed(bytemuck::cast_slice(part), xxh3_64(place)), Relaxed);
    }

    pub(crate) fn finish(self) -> u64 {
        self.0.into_inner()
    }
}
