//! Subscriptions, against a publisher that drops, garbles and forgets on demand.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use kvloom_api::kv_events::{Address, Batch, Event, Message, Removed, ReplayReply, Stored, replay_start};
use kvloom_fleet::events::{Listener, Live, Subscription};
use kvloom_route::{CacheEvent, Scope, StoredBlocks, Tier};
use tokio::task::JoinHandle;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend};

use crate::{PATIENCE, eventually};

fn ipc(folder: &Path, name: &str) -> Address {
    Address::Ipc(folder.join(name))
}

async fn bound<S: Socket>(folder: &Path, name: &str) -> S {
    _ = std::fs::remove_file(folder.join(name));
    let mut socket = S::new();
    socket.bind(&ipc(folder, name).to_string()).await.unwrap();
    socket
}

/// An event that tells a batch apart.
fn mark(number: u64) -> Event {
    Event::Removed(Removed { hashes: vec![number], ..Removed::default() })
}

struct Publisher {
    live: PubSocket,
    history: Arc<Mutex<Vec<Message>>>,
    replays: JoinHandle<()>,
    next: u64,
}

impl Publisher {
    async fn bind(folder: &Path) -> Self {
        Self::with(bound(folder, "live").await, folder).await
    }

    /// Like vLLM before a slow reader, it drops a reply in the middle of a long replay.
    async fn with(live: PubSocket, folder: &Path) -> Self {
        let (history, mut socket) =
            (Arc::<Mutex<Vec<Message>>>::default(), bound::<RouterSocket>(folder, "replay").await);
        let kept = history.clone();
        let replays = tokio::spawn(async move {
            loop {
                let Ok(request) = socket.recv().await.map(|request| request.into_vec()) else { continue };
                let start = replay_start(&request[1..]).unwrap();
                let mut messages = kept.lock().unwrap().clone();
                messages.retain(|message| message.sequence >= start);
                let sent = messages.into_iter().enumerate().filter(|(position, _)| *position != 3 || start > 0);
                for reply in sent.map(|(_, message)| ReplayReply::Message(message)).chain([ReplayReply::End]) {
                    _ = socket.send([&request[..1], &reply.frames()].concat().try_into().unwrap()).await;
                }
            }
        });
        Self { live, history, replays, next: 0 }
    }

    /// Numbers a batch and keeps it for replay.
    fn withhold(&mut self, events: Vec<Event>) -> Message {
        let payload = Batch { time: fastrand::f64(), events, rank: None }.encode().into();
        let message = Message { topic: "kv@worker:1@model".into(), sequence: self.next, payload };
        self.history.lock().unwrap().push(message.clone());
        self.next += 1;
        message
    }

    async fn publish(&mut self, events: Vec<Event>) {
        let message = self.withhold(events);
        self.send(message.frames()).await;
    }

    async fn send(&mut self, frames: Vec<Bytes>) {
        self.live.send(frames.try_into().unwrap()).await.unwrap();
    }

    /// Publishes empty batches until one has come live.
    async fn reach(&mut self, subscriber: &Subscriber) {
        let counters = subscriber.subscription.counters();
        let live = || counters.batches.get().saturating_sub(counters.replayed.get());
        let (before, began) = (live(), std::time::Instant::now());
        while live() <= before {
            assert!(began.elapsed() < PATIENCE, "nothing comes live");
            self.publish(Vec::new()).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.replays.abort();
    }
}

/// Keeps the events from the last that made an index start again.
struct Subscriber {
    subscription: Subscription,
    events: Arc<Mutex<Vec<CacheEvent>>>,
}

impl Subscriber {
    fn start(live: Live, replay: Option<Address>) -> Self {
        let events = Arc::<Mutex<Vec<_>>>::default();
        let kept = events.clone();
        let sink = move |batch: &[CacheEvent]| {
            let mut kept = kept.lock().unwrap();
            for event in batch {
                kept.retain(|_| !matches!(event, CacheEvent::Cleared | CacheEvent::Lost));
                kept.push(event.clone());
            }
        };
        Self { subscription: Subscription::start(live, replay, sink), events }
    }

    fn dial(folder: &Path, replay: bool) -> Self {
        Self::start(Live::Dial(ipc(folder, "live")), replay.then(|| ipc(folder, "replay")))
    }

    async fn has(&self, first: CacheEvent, marks: impl IntoIterator<Item = u64>) {
        let marks = marks.into_iter().map(|number| CacheEvent::Removed(vec![number], Tier::Device));
        let expected: Vec<_> = [first].into_iter().chain(marks).collect();
        eventually(&format!("it has {expected:?}"), || *self.events.lock().unwrap() == expected).await;
    }
}

#[tokio::test]
async fn replay_brings_the_past_a_gap_and_a_lost_last_batch_once_each() {
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::bind(folder.path()).await;
    (0..6).for_each(|number| _ = publisher.withhold(vec![mark(number)]));
    let subscriber = Subscriber::dial(folder.path(), true);
    subscriber.has(CacheEvent::Cleared, 0..6).await;
    publisher.reach(&subscriber).await;
    publisher.withhold(vec![mark(6)]);
    publisher.publish(vec![mark(7)]).await;
    publisher.publish(vec![mark(8)]).await;
    subscriber.has(CacheEvent::Cleared, 0..9).await;
    publisher.withhold(vec![mark(9)]);
    subscriber.has(CacheEvent::Cleared, 0..10).await;
    assert_eq!(subscriber.subscription.counters().gaps.get(), 0);
}

#[tokio::test]
async fn a_publisher_that_has_lost_its_first_batches_is_still_followed() {
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::bind(folder.path()).await;
    (0..3).for_each(|number| _ = publisher.withhold(vec![mark(number)]));
    publisher.history.lock().unwrap().remove(0);
    Subscriber::dial(folder.path(), true).has(CacheEvent::Lost, 1..3).await;
}

#[tokio::test]
async fn without_replay_a_gap_forgets_what_came_before() {
    let folder = tempfile::tempdir().unwrap();
    let (mut publisher, subscriber) = (Publisher::bind(folder.path()).await, Subscriber::dial(folder.path(), false));
    publisher.reach(&subscriber).await;
    publisher.publish(vec![mark(0)]).await;
    publisher.withhold(vec![mark(1)]);
    publisher.publish(vec![mark(2)]).await;
    subscriber.has(CacheEvent::Lost, [2]).await;
}

#[tokio::test]
async fn a_restart_is_seen_whether_or_not_the_connection_ends() {
    let folder = tempfile::tempdir().unwrap();
    let (mut publisher, subscriber) = (Publisher::bind(folder.path()).await, Subscriber::dial(folder.path(), true));
    publisher.reach(&subscriber).await;
    publisher.publish(vec![mark(0)]).await;
    subscriber.has(CacheEvent::Cleared, [0]).await;
    for (number, live) in [(1, false), (2, true)] {
        publisher.next = 0;
        publisher.history.lock().unwrap().clear();
        let first = publisher.withhold(vec![mark(number)]);
        if live {
            publisher.send(first.frames()).await;
        }
        subscriber.has(CacheEvent::Cleared, [number]).await;
    }
    drop(publisher);
    subscriber.has(CacheEvent::Lost, []).await;
    let mut publisher = Publisher::bind(folder.path()).await;
    publisher.publish(vec![mark(3)]).await;
    subscriber.has(CacheEvent::Cleared, [3]).await;
    assert!(subscriber.subscription.counters().reconnections.get() > 0);
}

#[tokio::test]
async fn a_malformed_message_is_counted_and_harms_no_later_one() {
    let folder = tempfile::tempdir().unwrap();
    let (mut publisher, subscriber) = (Publisher::bind(folder.path()).await, Subscriber::dial(folder.path(), false));
    publisher.reach(&subscriber).await;
    publisher.send(vec!["one frame".into()]).await;
    publisher.send(vec!["topic".into(), "number".into(), "payload".into()]).await;
    let garbled = Message { payload: "no batch".into(), ..publisher.withhold(Vec::new()) };
    publisher.send(garbled.frames()).await;
    publisher.publish(vec![mark(1)]).await;
    subscriber.has(CacheEvent::Lost, [1]).await;
    assert_eq!(subscriber.subscription.counters().malformed.get(), 3);
}

#[tokio::test]
async fn only_blocks_that_make_a_prefix_hit_are_handed_on() {
    let folder = tempfile::tempdir().unwrap();
    let (mut publisher, subscriber) = (Publisher::bind(folder.path()).await, Subscriber::dial(folder.path(), true));
    let plain = Stored { hashes: vec![1, 2], tokens: vec![5, 6, 7, 8], block_size: 2, ..Stored::default() };
    let events = vec![
        Event::Stored(Stored { group: Some(1), attention_kind: Some("sliding_window".into()), ..plain.clone() }),
        Event::Removed(Removed { hashes: vec![1], group: Some(1), medium: None }),
        Event::Stored(Stored { block_size: 3, ..plain.clone() }),
        Event::Stored(Stored { cache_salt: Some("salt".into()), ..plain.clone() }),
        Event::Stored(Stored { tokens: Vec::new(), medium: Some("CPU".into()), ..plain.clone() }),
    ];
    publisher.publish(events).await;
    let (scope, Stored { hashes, tokens, .. }) = (Scope::new(None, Some("salt")), plain);
    let stored = StoredBlocks { parent: None, scope, hashes: hashes.clone(), tokens, tier: Tier::Device };
    let removed = CacheEvent::RemovedFromGroup { group: 1, hashes: vec![1], tier: Tier::Device };
    let expected =
        [CacheEvent::Cleared, removed, CacheEvent::Stored(stored), CacheEvent::Copied(hashes, Tier::Offloaded)];
    eventually("they are translated", || *subscriber.events.lock().unwrap() == expected).await;
}

#[tokio::test]
async fn a_listener_tells_publishers_apart_by_their_topics() {
    let folder = tempfile::tempdir().unwrap();
    let (address, mut socket) = (ipc(folder.path(), "listener"), PubSocket::new());
    let listener = Listener::bind(&address).await.unwrap();
    let [named, other] = ["worker:1", "worker:2"].map(|name| Live::Listen(listener.inbox(name.into())));
    let (named, other) = (Subscriber::start(named, None), Subscriber::start(other, None));
    socket.connect(&address.to_string()).await.unwrap();
    let mut publisher = Publisher::with(socket, folder.path()).await;
    publisher.reach(&named).await;
    publisher.publish(vec![Event::Cleared, mark(4)]).await;
    named.has(CacheEvent::Cleared, [4]).await;
    assert_eq!(other.subscription.counters().batches.get(), 0);
}
