//! The connection to a publisher, made again whenever it is lost or in doubt.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use kvloom_api::kv_events::{Address, Message};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use zeromq::{Socket, SocketEvent, SocketRecv, SubSocket};

use super::Inbox;
use super::follower::{Audit, EventCounters, Follower};

/// Short, because within one attempt the socket backs off further and further.
const DIAL_TIME: Duration = Duration::from_secs(1);
const DIAL_PAUSE: Duration = Duration::from_millis(200);
/// The silence after which the replay socket is asked whether anything was missed. It doubles from the first to the
/// second, since a publisher drops what it sends before a new subscription has reached it.
const QUIET: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(16)];

/// Where a cache's events come from as they happen.
#[derive(Debug)]
pub enum Live {
    Dial(Address),
    Listen(Inbox),
}

/// `None` stands for a message that is malformed.
type Messages<'a> = BoxStream<'a, Option<Message>>;

pub(super) async fn follow(mut live: Live, mut follower: Follower, restarted: Arc<Notify>) {
    loop {
        follower.disconnected();
        let messages = match &mut live {
            Live::Dial(address) => dial(address, follower.counters()).await,
            Live::Listen(inbox) => stream::poll_fn(|context| inbox.messages.poll_recv(context)).map(Some).boxed(),
        };
        tokio::select! {
            () = read(messages, &mut follower) => {}
            () = restarted.notified() => {}
        }
        follower.disconnected();
        sleep(DIAL_PAUSE).await;
    }
}

/// Returns when the connection is of no more use.
async fn read(mut messages: Messages<'_>, follower: &mut Follower) {
    follower.connected().await;
    let (mut quiet, mut overtaken) = (QUIET[0], false);
    loop {
        match timeout(quiet, messages.next()).await {
            Ok(None) => return,
            Ok(Some(message)) => {
                overtaken = false;
                follower.receive(message).await;
            }
            Err(_) => match follower.audit().await {
                Audit::Restarted => return,
                // Twice, with nothing live in between: the connection is dead.
                Audit::Missed if overtaken => return,
                Audit::Missed => (quiet, overtaken) = (QUIET[0], true),
                Audit::Nothing => quiet = QUIET[1].min(2 * quiet),
            },
        }
    }
}

/// The messages end with the connection. The socket would make a new one by itself, and hide a restart.
async fn dial(address: &Address, counters: &EventCounters) -> Messages<'static> {
    for attempt in 1_u64.. {
        let mut socket = SubSocket::new();
        let changes = socket.monitor();
        let connect = async {
            socket.subscribe("").await?;
            socket.connect(&address.to_string()).await
        };
        if let Ok(Ok(())) = timeout(DIAL_TIME, connect).await {
            tracing::info!("following the KV events at {address}");
            let lost = changes.any(|change| future::ready(matches!(change, SocketEvent::Disconnected(_))));
            let messages = stream::unfold(socket, async |mut socket| {
                Some((Message::from_frames(&socket.recv().await.ok()?.into_vec()), socket))
            });
            return messages.take_until(lost).boxed();
        }
        counters.failed_dials.inc();
        if attempt == 3 {
            tracing::warn!("no KV events at {address} yet, so the approximate index stands in");
        }
        sleep(DIAL_PAUSE).await;
    }
    stream::empty().boxed()
}
