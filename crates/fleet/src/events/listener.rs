//! A socket that publishers dial. Each names itself in its topic, as `kv@HOST:PORT@MODEL`.

use std::collections::HashMap;
use std::sync::Arc;

use kvloom_api::kv_events::{Address, Message};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use zeromq::{Socket, SocketRecv, SubSocket, ZmqError};

/// Batches that may wait for one subscription. It learns of any more from the gap that they leave.
const BACKLOG: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen for KV events on {0}: {1}")]
pub struct ListenError(Address, ZmqError);

type Inboxes = Mutex<HashMap<String, mpsc::Sender<Message>>>;

/// Dropping it closes the socket.
#[derive(Debug)]
pub struct Listener {
    inboxes: Arc<Inboxes>,
    _task: JoinSet<()>,
}

/// The messages of one publisher.
#[derive(Debug)]
pub struct Inbox {
    pub(super) messages: mpsc::Receiver<Message>,
}

impl Listener {
    pub async fn bind(address: &Address) -> Result<Self, ListenError> {
        let mut socket = SubSocket::new();
        let bind = async {
            socket.subscribe("").await?;
            socket.bind(&address.to_string()).await
        };
        let bound = bind.await.map_err(|error| ListenError(address.clone(), error))?;
        tracing::info!("taking KV events at {bound}");
        let inboxes = Arc::<Inboxes>::default();
        Ok(Self { _task: JoinSet::from_iter([deliver(socket, inboxes.clone())]), inboxes })
    }

    /// `publisher` is the `HOST:PORT` of its topic. An earlier inbox of that name gets no more.
    pub fn inbox(&self, publisher: String) -> Inbox {
        let ((sender, messages), mut inboxes) = (mpsc::channel(BACKLOG), self.inboxes.lock());
        inboxes.retain(|_, sender| !sender.is_closed());
        inboxes.insert(publisher, sender);
        Inbox { messages }
    }
}

async fn deliver(mut socket: SubSocket, inboxes: Arc<Inboxes>) {
    let mut strays = 0_u64;
    loop {
        // An error ends the connection of one publisher, which dials again.
        let Ok(frames) = socket.recv().await else {
            tokio::task::yield_now().await;
            continue;
        };
        let Some(message) = Message::from_frames(&frames.into_vec()) else { continue };
        if let Some(inbox) = message.publisher().and_then(|publisher| inboxes.lock().get(publisher).cloned()) {
            _ = inbox.try_send(message);
            continue;
        }
        strays += 1;
        if strays.is_power_of_two() {
            let topic = String::from_utf8_lossy(&message.topic[..message.topic.len().min(256)]);
            tracing::warn!(?topic, strays, "the topic of a KV event is not kv@HOST:PORT@MODEL of a known worker");
        }
    }
}
