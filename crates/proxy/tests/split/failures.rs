//! A worker fails or the client hangs up, at each step.

use std::time::Duration;

use kvloom_api::ApiType::Chat;
use kvloom_disagg::{Config, Connector, Retries};
use kvloom_route::Role;
use serde_json::{Value, json};

use crate::rig::*;
use crate::worker::{Leg, Worker};

const AT_ONCE: [Connector; 2] = [Connector::Mooncake, Connector::Sglang];

fn hello() -> Value {
    chat(json!({"stream": true}))
}

fn leased() -> Value {
    json!({"kv_transfer_params": merged(blocks(), json!({"kvloom_lease": "abc123"}))})
}

#[track_caller]
fn is_release(leg: Leg) {
    assert_eq!((leg.head.method.as_str(), leg.head.uri.path()), ("DELETE", "/kvloom/leases/abc123"));
    leg.respond(());
}

#[tokio::test]
async fn a_failed_prefill_is_the_sidecars_answer_and_has_the_router_prefill_on_decode() {
    for (connector, mut rig) in Rig::all().await {
        let reply = rig.send(Chat, hello());
        let waiting = if AT_ONCE.contains(&connector) { Some(rig.decode.next().await.stream()) } else { None };
        rig.prefill.next().await.refuse(500);
        if let Some(feed) = waiting {
            feed.cancelled().await;
        }
        match rig.face {
            Face::Sidecar => {
                let head = reply.head().await;
                assert_eq!((head.status().as_u16(), head.headers()["x-reason"].to_str().unwrap()), (500, "own"));
                assert_eq!(rest(head).await.unwrap(), "the worker's own words");
                assert!(rig.decode.is_uncalled());
            }
            Face::Router if connector == Connector::Sglang => {
                assert_eq!(reply.text().await.0, 503);
                assert!(rig.decode.is_uncalled());
            }
            Face::Router => {
                let whole = rig.decode.next().await;
                assert_eq!(whole.json(), hello());
                whole.answer(json!({}));
                assert!(!reply.head().await.headers().contains_key("x-kvloom-prefill"));
            }
        }
    }
}

#[tokio::test]
async fn the_router_tries_another_prefill_worker_but_not_after_a_400() {
    let (mut one, mut other, mut decode) = (Worker::start().await, Worker::start().await, Worker::start().await);
    let workers = [(Role::Prefill, &one), (Role::Prefill, &other), (Role::Decode, &decode)];
    let proxy = router(Config::default(), &workers).await;
    let mut next = async || tokio::select! { leg = one.next() => (0, leg), leg = other.next() => (1, leg) };

    let reply = post(proxy, Chat.path(), &[], hello());
    next().await.1.refuse(400);
    assert_eq!(reply.text().await, (400, "the worker's own words".into()));

    let reply = post(proxy, Chat.path(), &[], hello());
    let (crashed, _) = next().await;
    let (second, leg) = next().await;
    leg.answer(offer());
    decode.next().await.answer(json!({}));
    assert_ne!(crashed, second);
    assert_eq!(reply.head().await.headers()["x-kvloom-prefill"], format!("http://{}", [one, other][second].address));
}

#[tokio::test]
async fn only_a_failure_that_may_pass_is_retried() {
    let retries = Retries { max: 3, backoff: Duration::from_millis(1) };
    let mut rig = Rig::new(Face::Sidecar, Config { retries, ..Config::default() }).await;
    for statuses in [&[500][..], &[429], &[503, 400], &[502, 503, 504, 503]] {
        let reply = rig.send(Chat, hello());
        for &status in statuses {
            rig.prefill.next().await.refuse(status);
        }
        assert_eq!(reply.text().await.0, *statuses.last().unwrap());
        assert!(rig.prefill.is_uncalled() && rig.decode.is_uncalled());
    }
    let _reply = rig.send(Chat, hello());
    drop(rig.prefill.next().await);
    assert_eq!(rig.prefilled(offer()).await.params(), blocks());
}

#[tokio::test]
async fn the_sidecars_own_errors_come_in_its_envelope() {
    let (_held, closed) = closed_port();
    let bad_gateway = (502, "BadGateway".to_owned());
    let mut rig = Rig::new(Face::Sidecar, Config::default()).await;
    for prefiller in [&closed.to_string(), "two words", "127.0.0.1:port"] {
        assert_eq!(post(rig.proxy, Chat.path(), &[(PREFILLER, prefiller)], hello()).error().await, bad_gateway);
    }
    let reply = rig.send(Chat, hello());
    rig.prefill.next().await.respond("not JSON");
    assert_eq!(reply.error().await, (400, "BadRequestError".into()));
    let reply = rig.send(Chat, hello());
    drop(rig.prefilled(offer()).await);
    assert_eq!(reply.error().await, bad_gateway);

    let no_bootstrap = Config { mooncake_bootstrap_port: closed.port(), ..using(Connector::Mooncake) };
    rig.proxy = sidecar(sidecar_config(no_bootstrap, rig.decode.address)).await[0];
    assert_eq!(rig.send(Chat, hello()).error().await, bad_gateway);

    rig.proxy = sidecar(sidecar_config(Config::default(), closed)).await[0];
    assert_eq!(post(rig.proxy, Chat.path(), &[], hello()).error().await, (503, "ServiceUnavailable".into()));
    let reply = rig.send(Chat, hello());
    rig.prefill.next().await.answer(leased());
    assert_eq!(reply.error().await, (503, "ServiceUnavailable".into()));
    is_release(rig.prefill.next().await);
}

#[tokio::test]
async fn a_hang_up_cancels_whichever_leg_is_running() {
    for (connector, mut rig) in Rig::all().await {
        let reply = rig.send(Chat, hello());
        let mut running = vec![rig.prefill.next().await];
        if AT_ONCE.contains(&connector) {
            running.push(rig.decode.next().await);
        }
        drop(reply);
        for leg in running {
            leg.cancelled().await;
        }

        let reply = rig.send(Chat, hello());
        let decode = rig.prefilled(offer()).await;
        drop(reply);
        decode.cancelled().await;

        let reply = rig.send(Chat, hello());
        let feed = rig.prefilled(offer()).await.stream().event(json!({}));
        drop(reply.head().await);
        feed.cancelled().await;
    }
}

#[tokio::test]
async fn a_lease_is_released_unless_decode_has_answered_in_full() {
    for face in FACES {
        let mut rig = Rig::new(face, Config::default()).await;
        let reply = rig.send(Chat, hello());
        rig.prefilled(leased()).await.stream().event(json!({}));
        assert_eq!(reply.text().await.0, 200);

        let reply = rig.send(Chat, hello());
        let _unadmitted = rig.prefilled(leased()).await;
        drop(reply);
        is_release(rig.prefill.next().await);

        let reply = rig.send(Chat, hello());
        rig.prefilled(leased()).await.refuse(400);
        assert_eq!(reply.text().await.0, 400);
        is_release(rig.prefill.next().await);

        let reply = rig.send(Chat, hello());
        let feed = rig.prefilled(leased()).await.stream().event(json!({}));
        let head = reply.head().await;
        feed.crash();
        let is_failure = rest(head).await.ok().is_none_or(|stream| stream.contains(r#"data: {"error":"#));
        assert!(is_failure, "a broken stream must not look complete");
        is_release(rig.prefill.next().await);
    }
}

#[tokio::test]
async fn legs_that_go_at_once_survive_prefill_ending_last() {
    for (face, connector) in FACES.into_iter().flat_map(|face| AT_ONCE.map(|connector| (face, connector))) {
        let mut rig = Rig::new(face, using(connector)).await;
        let reply = rig.send(Chat, chat(json!({})));
        let prefill = rig.prefill.next().await;
        rig.decode.next().await.answer(json!({"from": "decode"}));
        assert_eq!(reply.json().await, json!({"from": "decode"}));

        // A whole further request gives a cancellation the time to arrive.
        let reply = rig.send(Chat, chat(json!({})));
        rig.prefilled(json!({})).await.answer(json!({}));
        reply.json().await;
        assert!(prefill.is_awaited());
    }
}

#[tokio::test]
async fn a_stream_that_opened_early_is_cut_when_its_kv_cannot_come() {
    let mut rig = Rig::new(Face::Sidecar, using(Connector::Mooncake)).await;
    let reply = rig.send(Chat, hello());
    let feed = rig.decode.next().await.stream().event(json!({"opening": true}));
    let head = reply.head().await;
    rig.prefill.next().await.refuse(500);
    assert!(rest(head).await.is_err());
    feed.cancelled().await;
}
