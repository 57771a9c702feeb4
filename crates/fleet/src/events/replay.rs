//! One request to a publisher's replay socket. Each has a connection of its own, so none reads another's replies.

use std::time::Duration;

use kvloom_api::kv_events::{Address, Message, ReplayReply, replay_request};
use tokio::time::timeout;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, ZmqResult};

/// The time limit for the connection, and for each reply.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct ReplayFailed;

pub(super) struct Replay(DealerSocket);

impl Replay {
    pub(super) async fn start(address: &Address, sequence: u64) -> Result<Self, ReplayFailed> {
        let mut socket = DealerSocket::new();
        within_patience(socket.connect(&address.to_string())).await?;
        within_patience(socket.send(replay_request(sequence).try_into().expect("a request has frames"))).await?;
        Ok(Self(socket))
    }

    /// `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Message>, ReplayFailed> {
        match ReplayReply::from_frames(&within_patience(self.0.recv()).await?.into_vec()).ok_or(ReplayFailed)? {
            ReplayReply::Message(message) => Ok(Some(message)),
            ReplayReply::End => Ok(None),
        }
    }
}

async fn within_patience<T>(step: impl Future<Output = ZmqResult<T>>) -> Result<T, ReplayFailed> {
    timeout(PATIENCE, step).await.ok().and_then(Result::ok).ok_or(ReplayFailed)
}
