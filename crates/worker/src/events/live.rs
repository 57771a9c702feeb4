//! The PUB socket, which either listens for subscribers or dials one.

use std::time::Duration;

use futures_util::StreamExt;
use kvloom_api::kv_events::{Address, Message};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use zeromq::{PubSocket, Socket, SocketEvent, SocketSend};

use super::socket::{EventError, listen, multipart};

/// Short, because within one attempt the socket backs off further and further.
const DIAL_TIME: Duration = Duration::from_secs(1);
const DIAL_PAUSE: Duration = Duration::from_millis(100);
/// Batches that wait while a subscriber is being dialled.
const BACKLOG: usize = 1024;

pub(super) struct Live(mpsc::Sender<Message>);

impl Live {
    pub(super) async fn open(address: Address) -> Result<Self, EventError> {
        let (sender, mut messages) = mpsc::channel(BACKLOG);
        let mut socket = PubSocket::new();
        if address.is_for_binding() {
            listen(&mut socket, &address, "publishing").await?;
            tokio::spawn(async move { forward(&mut messages, &mut socket).await });
        } else {
            tracing::info!("sending KV events to {address}");
            tokio::spawn(dial(address, messages, socket));
        }
        Ok(Self(sender))
    }

    /// Never waits. A subscriber learns of a dropped batch from the gap in their numbers.
    pub(super) fn send(&self, message: Message) {
        _ = self.0.try_send(message);
    }
}

/// Dials again whenever the subscriber is lost, which the socket does not do by itself.
async fn dial(address: Address, mut messages: mpsc::Receiver<Message>, mut socket: PubSocket) {
    while !messages.is_closed() {
        let mut changes = socket.monitor();
        if let Ok(Ok(())) = timeout(DIAL_TIME, socket.connect(&address.to_string())).await {
            let lost = async { while !matches!(changes.next().await, Some(SocketEvent::Disconnected(_)) | None) {} };
            tokio::select! {
                () = forward(&mut messages, &mut socket) => {}
                () = lost => {}
            }
        }
        sleep(DIAL_PAUSE).await;
    }
}

async fn forward(messages: &mut mpsc::Receiver<Message>, socket: &mut PubSocket) {
    while let Some(message) = messages.recv().await {
        _ = socket.send(multipart(message.frames())).await;
    }
}
