//! The seam between the protocols and whatever carries their requests.

use axum_core::response::Response;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Request;

use crate::Address;

/// The way to one worker. Dropping a future, or the body of a response, must cancel the request.
pub trait Link: Send + Sync {
    /// Where other workers find this one.
    fn address(&self) -> Address;

    /// The request's URI is a path and a query.
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>>;

    /// Sends plain HTTP to another port of the worker's host.
    fn send_to_port(&self, port: u16, request: Request<Bytes>) -> BoxFuture<'_, Result<Response, SendError>>;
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
