//! The ways in which a request can end without a reply from the decode worker.

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::SendError;

/// Why a split request has no reply. Nothing has gone to the client and no leg is still running, so a driver
/// may try other workers.
///
/// An error status from the decode worker is no `Failure`: it is the reply.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The decode leg was never sent or, where both go at once, has been cancelled.
    #[error("The prefill worker {0}.")]
    Prefill(#[from] LegFailure),
    #[error("{}", describe_decode(.0))]
    Decode(#[from] SendError),
    #[error("The decode worker's reply is {0}.")]
    DecodeMalformed(String),
}

/// Why a leg to a prefill worker, an encoder or a renderer gave nothing to go on with.
#[derive(Debug, thiserror::Error)]
pub enum LegFailure {
    #[error("cannot be reached: {0}")]
    Unreachable(String),
    #[error("failed before it had replied: {0}")]
    Broken(String),
    /// The worker's whole reply, whose status is not 2xx.
    #[error("answered {}", .0.status())]
    Refused(Box<Response<Bytes>>),
    #[error("sent a reply that is {0}")]
    Malformed(String),
    #[error("did not answer in time")]
    TimedOut,
    #[error("did not name its engines on its bootstrap port: {0}")]
    Bootstrap(String),
}

fn describe_decode(error: &SendError) -> String {
    match error {
        SendError::Unreachable(cause) => format!("The decode worker cannot be reached: {cause}."),
        SendError::Exhausted(cause) => format!("This proxy cannot open another connection: {cause}."),
        SendError::Failed(cause) => format!("The decode worker failed before it had replied: {cause}."),
    }
}

impl LegFailure {
    /// Whether the same request to the same worker might succeed.
    pub(crate) fn is_transient(&self) -> bool {
        const TRANSIENT: [StatusCode; 3] =
            [StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT];
        match self {
            Self::Unreachable(_) | Self::Broken(_) => true,
            Self::Refused(reply) => TRANSIENT.contains(&reply.status()),
            Self::Malformed(_) | Self::TimedOut | Self::Bootstrap(_) => false,
        }
    }
}

impl From<SendError> for LegFailure {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Unreachable(cause) | SendError::Exhausted(cause) => Self::Unreachable(cause),
            SendError::Failed(cause) => Self::Broken(cause),
        }
    }
}
