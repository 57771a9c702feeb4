//! The ROUTER socket, which sends recent batches again to whoever missed them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvloom_api::kv_events::{Address, Message, ReplayReply, replay_start};
use zeromq::{RouterSocket, Socket, SocketRecv, SocketSend};

use super::socket::{EventError, listen, multipart};

pub(super) struct History {
    messages: Mutex<VecDeque<Message>>,
    limit: usize,
}

impl History {
    pub(super) async fn serve(address: &Address, limit: usize) -> Result<Arc<Self>, EventError> {
        let mut socket = RouterSocket::new();
        listen(&mut socket, address, "replaying").await?;
        let history = Arc::new(Self { messages: Mutex::default(), limit });
        tokio::spawn(history.clone().answer(socket));
        Ok(history)
    }

    pub(super) fn push(&self, message: Message) {
        let mut messages = self.lock();
        messages.push_back(message);
        if messages.len() > self.limit {
            messages.pop_front();
        }
    }

    async fn answer(self: Arc<Self>, mut socket: RouterSocket) {
        while let Ok(request) = socket.recv().await {
            let frames = request.into_vec();
            let Some(start) = replay_start(&frames[1..]) else { continue };
            for reply in self.since(start).into_iter().map(ReplayReply::Message).chain([ReplayReply::End]) {
                if socket.send(multipart([&frames[..1], &reply.frames()].concat())).await.is_err() {
                    break;
                }
            }
        }
    }

    fn since(&self, start: u64) -> Vec<Message> {
        let messages = self.lock();
        messages.range(messages.partition_point(|message| message.sequence < start)..).cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Message>> {
        self.messages.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
