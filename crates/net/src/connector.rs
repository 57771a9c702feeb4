//! Connecting to a worker when this process is short of file descriptors.

use std::error::Error;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fs, io, iter};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt};

const RETRY_PAUSE: Duration = Duration::from_millis(10);
const MAX_RETRIES: u32 = 100;
/// With fewer free descriptors than this, other name lookups may have held the last of them for a moment.
const SPARE_DESCRIPTORS: usize = 48;

/// A connection failed for want of something in this process, and not by the worker's fault.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Exhausted(String);

/// Tries again for up to a second while descriptors are short. A burst of clients can take every descriptor, so each
/// attempt gives up after a time of its own: those that fail first free the descriptors with which the rest succeed.
#[derive(Clone, Debug)]
pub(crate) struct RetryingConnector(pub HttpConnector);

impl Service<Uri> for RetryingConnector {
    type Response = TokioIo<TcpStream>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (connector, mut retries) = (self.0.clone(), fastrand::u32(..=MAX_RETRIES));
        Box::pin(async move {
            loop {
                let error = match connector.clone().oneshot(uri.clone()).await {
                    Ok(stream) => return Ok(stream),
                    Err(error) => error,
                };
                let Some(exhausted) = shortage(&error) else { return Err(error.into()) };
                retries = retries.checked_sub(1).ok_or(exhausted)?;
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        })
    }
}

/// The error, its source, and so on.
pub(crate) fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

fn shortage(error: &(dyn Error + 'static)) -> Option<Exhausted> {
    let reported = causes(error).find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    // A name lookup that cannot open its files reports no such code, so files are opened here to find out.
    let open_spares = || (0..SPARE_DESCRIPTORS).map(|_| fs::File::open("/dev/null")).collect::<io::Result<Vec<_>>>();
    let code = reported.or_else(|| open_spares().err()?.raw_os_error())?;
    let is_ours = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM].contains(&code);
    is_ours.then(|| Exhausted(io::Error::from_raw_os_error(code).to_string()))
}
