//! A real engine's KV events, as a subscriber sees them.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use kvloom_api::kv_events::{Batch, Event, Message, ReplayReply, Stored, replay_request};
use serde_json::{Value, json};
use tokio::time::timeout;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket};

use crate::support::{COMPLETIONS, MODEL, Server, completion, failure, kvloom, tokens};

/// An engine whose cache holds eight blocks.
pub(crate) fn small_engine(config: &Value, port: &str) -> Server {
    // Half a block more, for padding.
    let cache = ((8 * 16 + 8) * 23_040).to_string();
    let sizes = ["--threads", "1", "--max-model-len", "128", "--kv-cache-memory", &cache];
    Server::spawn(kvloom(&["engine", MODEL, "--port", port, "--kv-events-config", &config.to_string()]).args(sizes))
}

pub(crate) fn ipc(folder: &Path, name: &str) -> String {
    format!("ipc://{}", folder.join(name).display())
}

/// Asks until the batch numbered `start` has been published.
async fn replay(address: &str, start: u64) -> Vec<Message> {
    let (mut socket, mut messages) = (DealerSocket::new(), Vec::new());
    socket.connect(address).await.unwrap();
    while messages.is_empty() {
        socket.send(replay_request(start).try_into().unwrap()).await.unwrap();
        while let Some(ReplayReply::Message(one)) = ReplayReply::from_frames(&socket.recv().await.unwrap().into_vec()) {
            messages.push(one);
        }
    }
    messages
}

fn batch(message: &Message) -> Batch {
    Batch::decode(&message.payload).unwrap().0
}

#[tokio::test]
async fn stores_and_evictions_are_replayed() {
    let folder = tempfile::tempdir().unwrap();
    let (endpoint, address) = (ipc(folder.path(), "live"), ipc(folder.path(), "replay"));
    let config = json!({"enable_kv_cache_events": true, "endpoint": endpoint, "replay_endpoint": address, "hwm": 9});
    let (engine, prompt) = (small_engine(&config, "0"), tokens(0, 50));
    let mut salted = completion(&prompt, 1);
    salted["cache_salt"] = json!("tenant");
    engine.reply(COMPLETIONS, &salted).await;
    engine.reply(COMPLETIONS, &completion(&tokens(1, 100), 1)).await;

    let (mut next, mut stores, mut removed) = (0, Vec::new(), Vec::new());
    while stores.iter().map(|stored: &Stored| stored.hashes.len()).sum::<usize>() < 9 {
        for message in replay(&address, next).await {
            assert_eq!(message.sequence, next);
            next += 1;
            for event in batch(&message).events {
                match event {
                    Event::Stored(stored) => stores.push(stored),
                    Event::Removed(event) => removed.extend(event.hashes),
                    Event::Cleared => panic!("nothing was lost"),
                }
            }
        }
    }
    let hashes: Vec<_> = stores.iter().flat_map(|stored| stored.hashes.clone()).collect();
    let stored_tokens: Vec<_> = stores.iter().flat_map(|stored| stored.tokens.clone()).collect();
    assert_eq!(stored_tokens, [&prompt[..48], &tokens(1, 96)].concat());
    assert_eq!((stores[0].parent, stores[0].cache_salt.as_deref(), stores[0].block_size), (None, Some("tenant"), 16));
    assert!(stores.len() < 9, "consecutive blocks are joined");
    assert_eq!(removed, [hashes[2], hashes[1]]);
}

#[tokio::test]
async fn an_engine_dials_its_subscriber_again() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let endpoint = format!("tcp://127.0.0.1:{port}");
    let engine = small_engine(&json!({"publisher": "zmq", "endpoint": endpoint, "topic": "kv@a:1@m"}), "0");
    let mut seeds = 0..100;
    for _ in 0..2 {
        let mut socket = SubSocket::new();
        socket.subscribe("kv@").await.unwrap();
        socket.bind(&endpoint).await.unwrap();
        let frames = loop {
            engine.reply(COMPLETIONS, &completion(&tokens(seeds.next().unwrap(), 17), 1)).await;
            if let Ok(frames) = timeout(Duration::from_millis(500), socket.recv()).await {
                break frames.unwrap().into_vec();
            }
        };
        assert_eq!(Message::from_frames(&frames).unwrap().publisher(), Some("a:1"));
        socket.close().await;
    }
}

#[tokio::test]
async fn each_worker_of_a_process_publishes_as_a_rank() {
    let folder = tempfile::tempdir().unwrap();
    let (endpoint, address) = (ipc(folder.path(), "live"), ipc(folder.path(), "replay"));
    let config = json!({"publisher": "zmq", "endpoint": endpoint, "replay_endpoint": address}).to_string();
    let flags = ["serve", MODEL, "--workers", "2", "--policy", "round-robin", "--kv-events-config", &config];
    let server = Server::start(&flags);
    for seed in 0..2 {
        server.reply(COMPLETIONS, &completion(&tokens(seed, 17), 1)).await;
    }
    for (rank, address) in [(0, address.clone()), (1, format!("{address}_dp1"))] {
        assert_eq!(batch(&replay(&address, 0).await[0]).rank, Some(rank));
    }
}

#[test]
fn a_bad_config_is_refused_by_name() {
    for (config, cause) in [(r#"{"end_point": 1}"#, "end_point"), (r#"{"endpoint": "5557"}"#, "tcp://HOST:PORT")] {
        let output = kvloom(&["engine", "--kv-events-config", config]).output().unwrap();
        assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains(cause));
    }
    let config = r#"{"publisher": "zmq", "endpoint": "ipc:///no/such/folder"}"#;
    let output = kvloom(&["engine", MODEL, "--port", "0", "--kv-events-config", config]).output().unwrap();
    assert!(failure(output).contains("cannot listen on ipc:///no/such/folder"));
}
