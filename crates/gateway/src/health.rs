//! Health checks.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Uri};

use crate::fleet::{Fleet, Member};
use crate::upstream::SendError;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A worker that is only slow keeps its place and its index entries through a bad moment.
const STRIKES: u32 = 3;
/// Enough for any health page. Reading to the end lets the connection be used again.
const PROBE_BODY_CAP: usize = 64 << 10;

/// Checks every worker once before it returns, then keeps checking for as long as the fleet lives.
pub(crate) async fn start(fleet: &Arc<Fleet>, interval: Duration) {
    let first_checks = fleet.members.iter().map(|member| async move {
        match probe(member).await {
            Ok(()) => _ = fleet.mark_up(member),
            Err(cause) => tracing::warn!("{} is not up yet: {cause}", member.upstream.name()),
        }
        tokio::spawn(watch(Arc::downgrade(fleet), member.id.index(), interval));
    });
    join_all(first_checks).await;
}

async fn watch(fleet: Weak<Fleet>, index: usize, interval: Duration) {
    let mut strikes = 0;
    loop {
        tokio::time::sleep(interval).await;
        let Some(fleet) = fleet.upgrade() else { return };
        let member = &fleet.members[index];
        match probe(member).await {
            Ok(()) => {
                strikes = 0;
                if fleet.mark_up(member) {
                    tracing::info!("{} is up", member.upstream.name());
                }
            }
            Err(SendError::Failed(_)) if strikes + 1 < STRIKES => strikes += 1,
            Err(cause) => fleet.mark_down(member, &cause),
        }
    }
}

/// Any answer but a server error will do: not every OpenAI-compatible server has `/health`, or leaves it open.
async fn probe(member: &Member) -> Result<(), SendError> {
    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = Uri::from_static("/health");
    let exchange = async {
        let response = member.upstream.send(request).await?;
        let status = response.status();
        _ = axum::body::to_bytes(response.into_body(), PROBE_BODY_CAP).await;
        if status.is_server_error() { Err(SendError::Failed(format!("/health answered {status}"))) } else { Ok(()) }
    };
    let timed_out = |_| SendError::Failed("/health did not answer in time".to_owned());
    tokio::time::timeout(PROBE_TIMEOUT, exchange).await.map_err(timed_out)?
}
