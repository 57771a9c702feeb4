//! The blocks that a kvloom prefill worker keeps for a decode worker to pull.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use kvloom_api::JsonObject;
use tokio::runtime::Handle;

use crate::{Link, reply};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it asks the worker to free the blocks, which would otherwise wait for the lease to expire.
pub(crate) struct Lease {
    link: Arc<dyn Link>,
    release: Option<Request<Bytes>>,
}

impl Lease {
    /// `None` if the transfer parameters name no lease, as vLLM's do not.
    pub(crate) fn named_in(params: &JsonObject, link: Arc<dyn Link>, client_headers: &HeaderMap) -> Option<Self> {
        let is_hex = |id: &String| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let id = params.get("kvloom_lease").filter(is_hex)?;
        let mut release = Request::delete(format!("/kvloom/leases/{id}"));
        if let Some(key) = client_headers.get(AUTHORIZATION) {
            release = release.header(AUTHORIZATION, key);
        }
        Some(Self { link, release: release.body(Bytes::new()).ok() })
    }

    /// The decode worker has ended the lease itself.
    pub(crate) fn settle(mut self) {
        self.release = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (Some(request), Ok(runtime)) = (self.release.take(), Handle::try_current()) else { return };
        let link = self.link.clone();
        runtime.spawn(async move {
            let release = async { reply::whole(link.send(request).await?).await };
            if !matches!(tokio::time::timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(_))) {
                tracing::debug!("a lease on {} is left to expire", link.address());
            }
        });
    }
}
