//! Turning the peer that a picker names into a source that the workers can pull from.

use std::time::Duration;

use axum::body::to_bytes;
use http::{HeaderMap, Request};
use kvloom_api::scrape::samples;
use kvloom_disagg::{Address, Source, with_key};

use super::Sidecar;

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PAGE_BYTES: usize = 8 << 20;

impl Sidecar {
    /// `None` if the workers cannot pull, or `holder` will not serve them. It is dialled as a prefill worker is, and
    /// only if the decode worker is a kvloom engine.
    pub(super) async fn source(&self, holder: &Address, rank: u16, headers: &HeaderMap) -> Option<Source> {
        if let Some(tier) = self.protocol.p2p_source(holder, None, true) {
            return Some(tier);
        }
        // Requests do not wait for each other's probes, each of which may time out.
        if self.can_pull.get().is_none() {
            _ = self.can_pull.set(self.probe(rank, headers).await?);
        }
        let holder = self.prefillers.upstream(holder).ok().filter(|_| self.can_pull.get() == Some(&true))?;
        Source::engine(&*holder, headers).await
    }

    /// Whether the decode worker's metrics say that it can pull. `None` if it does not show them.
    async fn probe(&self, rank: u16, headers: &HeaderMap) -> Option<bool> {
        let read = async {
            let reply =
                self.decoders[usize::from(rank)].send(with_key(Request::get("/metrics"), headers)).await.ok()?;
            let reply = Some(reply).filter(|reply| reply.status().is_success())?;
            to_bytes(reply.into_body(), MAX_PAGE_BYTES).await.ok()
        };
        let page = tokio::time::timeout(PROBE_TIMEOUT, read).await.ok()??;
        Some(samples(&String::from_utf8_lossy(&page), &["kvloom_kv_pull_info"]).count() > 0)
    }
}
