//! The blocks that a kvloom prefill worker keeps for a decode worker to pull.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use kvloom_api::JsonObject;
use tokio::runtime::Handle;

use crate::{LeaseRelease, Link, reply};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// A lease on a prefill worker. Dropping it asks the worker to free the blocks, which would otherwise wait for the lease to expire.
pub(crate) struct Lease {
    link: Arc<dyn Link>,
    release: Option<LeaseRelease>,
}

impl Lease {
    /// `None` if the transfer parameters name no lease, as vLLM's do not.
    pub(crate) fn named_in(params: &JsonObject, link: Arc<dyn Link>, client_headers: &HeaderMap) -> Option<Self> {
        let is_hex = |id: &String| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let id: String = params.get("kvloom_lease").filter(is_hex)?;
        let mut release = Request::delete(format!("/kvloom/leases/{id}"));
        if let Some(key) = client_headers.get(AUTHORIZATION) {
            release = release.header(AUTHORIZATION, key);
        }
        let release = LeaseRelease {
            request: release.body(Bytes::new()).ok()?,
            kv_address: params.get("remote_host").zip(params.get("remote_port")),
            kv_opening: [&u32::try_from(id.len()).ok()?.to_be_bytes(), id.as_bytes()].concat(),
        };
        Some(Self { link, release: Some(release) })
    }

    /// Drops the lease without a release, since the decode worker has ended it.
    pub(crate) fn settle(mut self) {
        self.release = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (Some(lease), Ok(runtime)) = (self.release.take(), Handle::try_current()) else { return };
        let link = self.link.clone();
        runtime.spawn(async move {
            let release = async { reply::whole(link.release(lease).await?).await };
            if !matches!(tokio::time::timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(_))) {
                tracing::debug!("a lease on {} is left to expire", link.address());
            }
        });
    }
}
