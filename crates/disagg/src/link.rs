//! The seam between the protocols and whatever carries their requests.

use axum_core::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;

use crate::Address;

/// A transport to one worker. Dropping a future, or the body of a response, must cancel the request.
pub trait Link: Send + Sync {
    /// The address at which other workers reach this worker.
    fn address(&self) -> Address;

    /// The data-parallel rank that requests go to, if several are behind the address.
    fn rank(&self) -> Option<usize> {
        None
    }

    /// Sends a request, whose URI is only a path and a query.
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>>;

    /// Sends plain HTTP to another port of the worker's host.
    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>>;

    /// Ends a lease of the worker that answered an earlier request. A link whose requests can each reach another
    /// worker, as through a gateway, must use the lease's KV port instead of its HTTP request.
    fn release(&self, lease: LeaseRelease) -> BoxFuture<'_, Result<Response, SendError>> {
        self.send(lease.request)
    }
}

/// The two ways to make a kvloom prefill worker free the blocks that it holds for a decode worker.
#[derive(Debug)]
pub struct LeaseRelease {
    /// A request to the worker's HTTP port.
    pub request: Request<Bytes>,
    /// The worker's KV port, as its reply named it.
    pub kv_address: Option<(String, u16)>,
    /// A connection to the KV port takes the lease by sending this, and ends the lease by closing.
    pub kv_opening: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The worker saw nothing of the request, so another may take it.
    #[error("{0}")]
    Unreachable(String),
    /// This process has run out of file descriptors or the like. That says nothing of the worker, which saw nothing.
    #[error("{0}")]
    Exhausted(String),
    /// The worker may have acted on the request.
    #[error("{0}")]
    Failed(String),
}
