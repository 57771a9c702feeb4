//! Who may read a cache, and who may name a source.

use kvloom_api::ApiType;
use kvloom_engine::{BlockHash, Chain};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::{DENSE, FAILED, PULLED, SOURCE, TICKETS, address, engine, pulling, salted, sidecar, ticket};
use crate::hybrids::{model, scored, start, text};
use crate::support::{COMPLETIONS, Server, cached_tokens, completion, tokens};
use crate::transfer::{self, holds_nothing, with};

const HANDOVER: [&str; 3] = ["/kvloom/kv/offers", "/kvloom/kv/pulls", "/kvloom/kv/done"];

/// A puller that the test speaks for.
struct Caller(TcpStream);

impl Caller {
    /// `None` if the source does not admit it.
    async fn with(ticket: &Value) -> Option<Self> {
        let (socket, port) = (TcpSocket::new_v4().unwrap(), ticket["remote_port"].as_u64().unwrap() as u16);
        socket.set_recv_buffer_size(1 << 16).unwrap();
        let mut caller = Self(socket.connect(([127, 0, 0, 1], port).into()).await.unwrap());
        caller.say(format!("kvloom-pull/1 {}", ticket["kvloom_ticket"].as_str().unwrap()).as_bytes()).await;
        let greeting = caller.hear().await?;
        caller.say(&greeting).await;
        assert_eq!(caller.hear().await?, b"null");
        Some(caller)
    }

    async fn say(&mut self, text: &[u8]) {
        self.0.write_all(&[&(text.len() as u32).to_be_bytes(), text].concat()).await.unwrap();
    }

    async fn hear(&mut self) -> Option<Vec<u8>> {
        let mut text = vec![0; self.0.read_u32().await.ok()? as usize];
        self.0.read_exact(&mut text).await.ok().map(|_| text)
    }

    /// Names a chain and asks for `hashes`. Returns how many blocks of the chain the source has.
    async fn ask(&mut self, salt: Option<&str>, tokens: &[u32], hashes: &[BlockHash]) -> u32 {
        self.say(json!({"salt": salt, "tokens": tokens, "images": []}).to_string().as_bytes()).await;
        let blocks = self.0.read_u32().await.unwrap();
        let names = hashes.iter().flat_map(|hash| hash.0);
        self.0.write_all(&Vec::from_iter((hashes.len() as u32).to_be_bytes().into_iter().chain(names))).await.unwrap();
        blocks
    }
}

#[tokio::test]
async fn a_block_is_read_only_with_a_ticket_its_salt_and_all_the_tokens_before_it() {
    let (model, prompt) = (model(DENSE), text(0, 40));
    let source = engine(&model);
    source.reply(COMPLETIONS, &salted(&scored(&prompt), "a")).await;
    source.reply(COMPLETIONS, &scored(&text(1, 40))).await;
    let (second, ticket) = (Chain::new(16, Some("a"), prompt.clone()).hashes()[1], ticket(&source).await);
    assert!(Caller::with(&with(ticket.clone(), "kvloom_ticket", json!("0".repeat(32)))).await.is_none());
    for (salt, tokens, blocks, is_read) in [
        (Some("a"), &prompt[..], 2, true),
        (Some("b"), &prompt[..], 0, false),
        (None, &prompt[..], 0, false),
        (Some("a"), &prompt[..20], 1, false),
        (Some("a"), &prompt[16..], 0, false),
        (None, &text(1, 40)[..], 2, false),
    ] {
        let mut caller = Caller::with(&ticket).await.unwrap();
        assert_eq!(caller.ask(salt, tokens, &[second]).await, blocks);
        assert_eq!(caller.0.read_u8().await.is_ok(), is_read, "{salt:?} {tokens:?}");
    }
    let mut caller = Caller::with(&ticket).await.unwrap();
    caller.say(b"not a chain").await;
    assert!(caller.hear().await.is_none());
    assert_eq!(source.metric("kvloom_kv_blocks_served_total").await, 1.0);
}

#[tokio::test]
async fn a_puller_that_stops_reading_does_not_keep_the_blocks() {
    // More KV than the sockets' buffers take.
    let (source, prompt) = (transfer::engine(&[]), tokens(0, 500));
    source.reply(COMPLETIONS, &completion(&prompt, 1)).await;
    let mut caller = Caller::with(&ticket(&source).await).await.unwrap();
    assert_eq!(caller.ask(None, &prompt, Chain::new(16, None, prompt.clone()).hashes()).await, 31);
    caller.0.read_u8().await.unwrap();
    holds_nothing(&source).await;
    assert!(source.metric("kvloom_kv_blocks_served_total").await < 31.0);
}

#[tokio::test]
async fn engines_of_different_formats_do_not_pull_from_each_other() {
    let (model, body) = (model(DENSE), scored(&text(0, 100)));
    let (source, puller) = (start("engine", &model, &["--block-size=32"]), engine(&model));
    let cold = source.reply(COMPLETIONS, &body).await;
    let reply = pulling(&puller, ticket(&source).await, &body).await;
    assert_eq!((&reply["choices"], cached_tokens(&reply), puller.metric(FAILED).await), (&cold["choices"], 0, 1.0));
}

#[tokio::test]
async fn a_client_cannot_name_a_source_even_with_a_ticket() {
    let (model, prompt) = (model(DENSE), text(0, 100));
    let (source, puller) = (engine(&model), engine(&model));
    let (beside, served) = (sidecar(&puller, &[]), start("serve", &model, &[]));
    let [router, before_sidecar] = [&puller, &beside].map(|worker| Server::start(&["route", &worker.url]));
    let params = json!({"kv_transfer_params": {"remote_kv_source": ticket(&source).await}});
    let generate = json!({"token_ids": prompt, "sampling_params": {"max_tokens": 1, "extra_args": params}});
    let completion = with(scored(&prompt), "kv_transfer_params", params["kv_transfer_params"].clone());
    let header = [(SOURCE, &*address(&source))];
    // The engine itself obeys, which shows that the bait is good.
    let faces =
        [(&router, &header[..]), (&before_sidecar, &header), (&served, &header), (&beside, &[]), (&puller, &[])];
    for (face, headers) in faces {
        for (path, body) in [(COMPLETIONS, &completion), (ApiType::Generate.path(), &generate)] {
            let body = salted(body, &format!("{}{path}", face.url));
            source.reply(path, &body).await;
            let before = puller.metric(PULLED).await;
            assert_eq!(face.post_with(path, headers, &body).await.status(), 200);
            assert_eq!(puller.metric(PULLED).await > before, face.url == puller.url, "{path}");
        }
    }
    assert_eq!(served.metric(PULLED).await, 0.0);
}

#[tokio::test]
async fn the_routes_need_the_engines_key_and_are_closed_to_clients() {
    let model = model(DENSE);
    let (open, keyed) = (engine(&model), start("engine", &model, &["--api-key=secret"]));
    let (router, served) = (Server::start(&["route", &open.url]), start("serve", &model, &[]));
    let (shut, allowing) = (sidecar(&open, &[]), sidecar(&open, &["--allow-handover"]));
    let (body, placed) = (json!({"tokens": 1}), [("x-gateway-destination-endpoint", "127.0.0.1:1")]);
    for path in HANDOVER.into_iter().chain([TICKETS]) {
        let own = open.post(path, &body).await.status().as_u16();
        assert_eq!(own, if path.ends_with("pulls") { 400 } else { 200 }, "{path}");
        for (server, headers, status) in [
            (&keyed, &[][..], 401),
            (&router, &[], 404),
            (&served, &[], 404),
            (&open, &placed, 403),
            (&shut, &[], if path == TICKETS { own } else { 403 }),
            (&allowing, &[], own),
            (&allowing, &placed, 403),
        ] {
            assert_eq!(server.post_with(path, headers, &body).await.status(), status, "{path}");
        }
    }
}
