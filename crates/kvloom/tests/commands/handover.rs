//! Real engines that leave and arrive behind a router, and the caches that they pass on.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::precise::until;
use crate::support::{CHAT, MODEL, Server, cached_tokens, kvloom};
use crate::transfer::holds_nothing;

const BLOCK: u64 = 16;
const ADMIN: [(&str, &str); 1] = [("authorization", "Bearer admin")];

fn engine(port: u16) -> Server {
    Server::spawn(&mut kvloom(&["engine", MODEL, "--threads", "1", "--port", &port.to_string()]))
}

fn router(engines: &[&Server]) -> Server {
    let urls = engines.iter().map(|engine| engine.url.as_str());
    Server::start(&Vec::from_iter(["route", "--admin-key=admin", "--health-interval-ms=100"].into_iter().chain(urls)))
}

async fn order(router: &Server, route: &str, worker: &Server) {
    assert_eq!(router.post_with(route, &ADMIN, &json!({ "url": worker.url })).await.status(), 200);
}

async fn stop(engine: &mut Server) {
    engine.signal("TERM");
    while engine.child.try_wait().unwrap().is_none() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

struct Conversation {
    messages: Vec<Value>,
    /// The tokens of the last prompt and reply.
    known: u64,
}

impl Conversation {
    fn new(system: &str) -> Self {
        Self { messages: vec![json!({ "role": "system", "content": system })], known: 0 }
    }

    fn of(user: usize) -> Self {
        Self::new(&format!("Weaver {user} asks about looms. ").repeat(12))
    }

    /// Returns the tokens that were cached, and those of the earlier turns that were not.
    async fn ask(&mut self, router: &Server, question: &str) -> (u64, u64) {
        self.messages.push(json!({ "role": "user", "content": question }));
        let reply = router.reply(CHAT, &json!({ "messages": self.messages, "max_tokens": 6, "temperature": 0 })).await;
        self.messages.push(json!({ "role": "assistant", "content": reply["choices"][0]["message"]["content"] }));
        let known = std::mem::replace(&mut self.known, reply["usage"]["total_tokens"].as_u64().unwrap());
        (cached_tokens(&reply), known.saturating_sub(cached_tokens(&reply)))
    }
}

async fn assert_all_cached(router: &Server, conversations: &mut [Conversation]) {
    for (cached, missed) in join_all(conversations.iter_mut().map(|one| one.ask(router, "And then?"))).await {
        assert!(missed <= BLOCK, "{missed} tokens were computed again, and {cached} were cached");
    }
}

/// A router before all of these, with so many conversations that `old` alone has served.
async fn with_heirs(old: &Server, heirs: &[&Server], users: usize) -> (Server, Vec<Conversation>) {
    let (router, mut conversations) = (router(&[old]), Vec::from_iter((0..users).map(Conversation::of)));
    assert_all_cached(&router, &mut conversations).await;
    for heir in heirs {
        order(&router, "/kvloom/workers", heir).await;
    }
    router.wait_for("kvloom_router_worker_up", |up| up == 1.0 + heirs.len() as f64).await;
    (router, conversations)
}

#[tokio::test]
async fn a_drained_workers_conversations_go_on_from_the_caches_of_its_heirs() {
    let (old, heirs) = (engine(0), [engine(0), engine(0)]);
    let (router, mut conversations) = with_heirs(&old, &heirs.each_ref(), 4).await;
    order(&router, "/kvloom/workers/drain", &old).await;
    router.wait_for("kvloom_router_worker_up", |up| up == 2.0).await;
    drop(old);

    assert!(router.metric("kvloom_router_handed_over_tokens_total").await > 4.0 * 80.0);
    assert_all_cached(&router, &mut conversations).await;
    for heir in &heirs {
        assert!(heir.metric("kvloom_kv_pulled_tokens_total").await > 80.0);
    }
}

#[tokio::test]
async fn conversations_keep_their_caches_while_every_worker_is_restarted() {
    let mut engines = [engine(0), engine(0)];
    let (router, mut conversations) = (router(&engines.each_ref()), Vec::from_iter((0..4).map(Conversation::of)));
    assert_all_cached(&router, &mut conversations).await;
    for restarted in &mut engines {
        tokio::join!(stop(restarted), assert_all_cached(&router, &mut conversations[..2]));
        *restarted = engine(restarted.port());
        let serves = async || {
            let listed = router.client.get(format!("{}/kvloom/workers", router.url)).bearer_auth("admin").send();
            let listed: Value = listed.await.unwrap().json().await.unwrap();
            listed["workers"].as_array().unwrap().iter().all(|one| one["up"] == true && one["draining"] == false)
        };
        until("both engines serve", serves).await;
    }
    assert_all_cached(&router, &mut conversations).await;
}

#[tokio::test]
async fn a_new_worker_is_warmed_with_the_system_prompt_that_conversations_share() {
    let (old, new, system) = (engine(0), engine(0), "Answer every question about looms in one line. ".repeat(12));
    let router = router(&[&old]);
    for question in ["What is a warp?", "Name a shuttle's parts.", "How wide is linen?"] {
        Conversation::new(&system).ask(&router, &question.repeat(6)).await;
    }
    order(&router, "/kvloom/workers", &new).await;
    router.wait_for("kvloom_router_warmed_tokens_total", |tokens| tokens > 0.0).await;
    let (cached, _) = Conversation::new(&system).ask(&new, "Who built the first one?").await;
    assert!(cached >= 12 * 10 - BLOCK, "{cached}");
}

#[tokio::test]
async fn what_a_dead_or_frozen_heir_was_given_goes_to_another() {
    for signal in ["KILL", "STOP"] {
        let (mut old, [faulty, sound]) = (engine(0), [engine(0), engine(0)]);
        let (router, mut conversations) = with_heirs(&old, &[&faulty, &sound], 4).await;
        faulty.signal(signal);
        stop(&mut old).await;
        router.wait_for("kvloom_router_worker_up", |up| up == 1.0).await;
        assert_all_cached(&router, &mut conversations).await;
        holds_nothing(&sound).await;
    }
}

#[tokio::test]
async fn a_source_that_dies_or_freezes_as_it_drains_fails_no_request() {
    for signal in ["KILL", "STOP"] {
        let (old, heir) = (engine(0), engine(0));
        let (router, mut conversations) = with_heirs(&old, &[&heir], 4).await;
        order(&router, "/kvloom/workers/drain", &old).await;
        old.signal(signal);
        join_all(conversations.iter_mut().map(|one| one.ask(&router, "Are you there?"))).await;
        assert_all_cached(&router, &mut conversations).await;
        holds_nothing(&heir).await;
    }
}

#[tokio::test]
async fn a_cache_is_handed_over_through_sidecars() {
    let (mut old, heir) = (engine(0), engine(0));
    let sidecars = [&old, &heir].map(|engine| crate::pulls::sidecar(engine, &["--allow-handover"]));
    let (router, mut conversations) = with_heirs(&sidecars[0], &[&sidecars[1]], 2).await;
    stop(&mut old).await;
    assert_all_cached(&router, &mut conversations).await;
}
