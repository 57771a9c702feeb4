//! The source is killed or frozen, or the client hangs up, at each step of a pull.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};

use super::{DENSE, FAILED, SOURCE, address, engine, pulling, salted, sidecar, ticket};
use crate::hybrids::{model, scored, text};
use crate::support::{COMPLETIONS, Server, cached_tokens};
use crate::transfer::{holds_nothing, with};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    Freeze,
    HangUp,
}

/// Stands before a source's KV port.
struct Relay {
    listener: TcpListener,
    source_port: u16,
}

impl Relay {
    /// Comes with a ticket that leads through it.
    async fn before(source: &Server) -> (Self, Value) {
        let (listener, ticket) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), ticket(source).await);
        let (port, source_port) =
            (listener.local_addr().unwrap().port(), ticket["remote_port"].as_u64().unwrap() as u16);
        (Self { listener, source_port }, with(ticket, "remote_port", json!(port)))
    }

    /// Passes on what the puller says, and at most `bytes` of what the source does. Returns how many that was, and the
    /// open connections to the puller and to the source.
    async fn pass(&self, bytes: u64) -> (u64, TcpStream, TcpStream) {
        let mut puller = self.listener.accept().await.unwrap().0;
        let mut source = TcpStream::connect(("127.0.0.1", self.source_port)).await.unwrap();
        let ((mut from_puller, mut to_puller), (from_source, mut to_source)) = (puller.split(), source.split());
        let mut allowed = from_source.take(bytes);
        tokio::select! {
            _ = copy(&mut from_puller, &mut to_source) => {}
            _ = copy(&mut allowed, &mut to_puller) => {}
        }
        (bytes - allowed.limit(), puller, source)
    }
}

async fn check(family: &str) {
    let (model, body) = (model(family), scored(&text(0, 300)));
    let (mut source, puller) = (engine(&model), engine(&model));
    let answer = source.reply(COMPLETIONS, &body).await["choices"].take();
    let (relay, undisturbed) = Relay::before(&source).await;
    let (reply, total) = tokio::join!(pulling(&puller, undisturbed, &body), async { relay.pass(u64::MAX).await.0 });
    assert!(cached_tokens(&reply) >= 300 - 32);

    // The source sends its greeting, that it has no offer, its depth, and the blocks.
    let greeting = 4 + "kvloom-kv/1 model-0123456789abcdef.bf16.block-16".len() as u64;
    let (offer, depth) = (greeting + 8, greeting + 12);
    for bytes in [0, greeting, offer, depth, depth + 100, total / 2, total - 1] {
        for fault in [Fault::Kill, Fault::Freeze, Fault::HangUp] {
            let (case, failed) = (format!("{family}: {fault:?} after {bytes} bytes"), puller.metric(FAILED).await);
            let body = salted(&body, &case);
            source.reply(COMPLETIONS, &body).await;
            let (relay, ticket) = Relay::before(&source).await;
            let mut reply = Box::pin(pulling(&puller, ticket, &body));
            let (_, mut to_puller, to_source) = tokio::select! {
                halted = relay.pass(bytes) => halted,
                _ = &mut reply => panic!("{case}: the request did not wait for its pull"),
            };
            if fault == Fault::HangUp {
                drop(reply);
                // The puller closes its connection, and with that the relay closes the source's.
                _ = copy(&mut to_puller, &mut tokio::io::sink()).await;
            } else {
                source.signal(if fault == Fault::Kill { "KILL" } else { "STOP" });
                if fault == Fault::Kill {
                    to_puller.shutdown().await.unwrap();
                }
                assert_eq!(reply.await["choices"], answer, "{case}");
                assert_eq!(puller.metric(FAILED).await, failed + 1.0, "{case}");
            }
            drop(to_source);
            match fault {
                Fault::Kill => source = engine(&model),
                Fault::Freeze => source.signal("CONT"),
                Fault::HangUp => {}
            }
            holds_nothing(&puller).await;
            holds_nothing(&source).await;
            // Whatever arrived before the fault is cached, and must be right.
            assert_eq!(puller.reply(COMPLETIONS, &body).await["choices"], answer, "{case}");
        }
    }
}

#[tokio::test]
async fn with_full_attention() {
    check(DENSE).await;
}

#[tokio::test]
async fn with_checkpoints() {
    check("qwen3.5").await;
}

#[tokio::test]
async fn a_source_that_gives_no_ticket_costs_a_recompute() {
    let (model, body) = (model(DENSE), scored(&text(0, 100)));
    let (source, puller) = (engine(&model), engine(&model));
    let (proxy, holder) = (sidecar(&puller, &[]), address(&source));
    for (signal, cached) in [("STOP", 0), ("CONT", 96), ("KILL", 0)] {
        let (body, answer) = (salted(&body, signal), puller.reply(COMPLETIONS, &body).await["choices"].take());
        if signal == "CONT" {
            source.signal(signal);
        }
        source.reply(COMPLETIONS, &body).await;
        source.signal(signal);
        let reply: Value = proxy.post_with(COMPLETIONS, &[(SOURCE, &holder)], &body).await.json().await.unwrap();
        assert_eq!((&reply["choices"], cached_tokens(&reply)), (&answer, cached), "{signal}");
    }
    holds_nothing(&puller).await;
}

#[tokio::test]
async fn a_source_that_trickles_is_given_up() {
    let (model, body) = (model(DENSE), scored(&text(0, 700)));
    let (source, puller) = (engine(&model), engine(&model));
    let answer = source.reply(COMPLETIONS, &body).await["choices"].take();
    let (relay, ticket) = Relay::before(&source).await;
    let trickle = async {
        // Past the puller's last message, so that only blocks are left.
        let (_, mut puller, mut source) = relay.pass(1000).await;
        while let Ok(1..) = copy(&mut (&mut source).take(4096), &mut puller).await {
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    };
    let (reply, ()) = tokio::join!(pulling(&puller, ticket, &body), trickle);
    assert_eq!((&reply["choices"], puller.metric(FAILED).await), (&answer, 1.0));
    assert!((1..688).contains(&cached_tokens(&reply)));
}
