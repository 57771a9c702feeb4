//! Having a worker pull a prompt's KV from the kvloom engine that the scheduler has named as its source.

use std::sync::atomic::Ordering::Relaxed;

use http::HeaderMap;
use kvloom_disagg::Source;

use crate::Member;

impl Member {
    /// Whether it is a kvloom engine that gives tickets to its cache.
    pub fn serves_pulls(&self) -> bool {
        self.serves_pulls.load(Relaxed)
    }

    /// Asks a member that [`Self::serves_pulls`] for a ticket, with the key in a leg's `headers`.
    pub async fn pull_source(&self, headers: &HeaderMap) -> Option<Source> {
        Source::engine(&*self.upstream, headers).await
    }
}
