//! A worker is killed or the client hangs up, at each step of `nixlv2`.

use std::sync::Arc;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;

use super::gate::{Gate, Halt};
use super::{Face, Proxy};
use crate::support::{COMPLETIONS, Server, completion, tokens};
use crate::transfer::{engine, holds_nothing, with};

/// More tokens than an engine gets through before a fault strikes.
const ENDLESS: usize = 7000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Prefill,
    BetweenLegs,
    Pull,
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    HangUp,
    KillPrefill,
    KillDecode,
}

/// A lease that is left to expire outlasts the test's patience.
fn worker() -> Server {
    engine(&["--kv-lease-duration", "3600", "--max-num-batched-tokens", "32"])
}

fn request(prompt: usize, length: usize, case: &str) -> Value {
    with(with(completion(&tokens(0, prompt), length), "logprobs", json!(1)), "cache_salt", json!(case))
}

struct Fleet {
    face: Face,
    prefill: Server,
    decode: Server,
    /// The choices of an undisturbed request.
    answer: Value,
}

impl Fleet {
    fn strike(&mut self, fault: Fault) {
        let victim = match fault {
            Fault::HangUp => return,
            Fault::KillPrefill => &mut self.prefill.child,
            Fault::KillDecode => &mut self.decode.child,
        };
        victim.kill().unwrap();
        victim.wait().unwrap();
    }

    async fn check(&mut self, step: Step, fault: Fault) {
        let case = format!("{fault:?} at {step:?}");
        println!("{case}");
        let halt = match step {
            Step::Prefill | Step::BetweenLegs => Some(Halt::DecodeLeg),
            Step::Pull => Some(Halt::Pull),
            Step::Decode => None,
        };
        let gate = Gate::before(self.decode.port(), halt).await;
        // Starting blocks this thread, and the router's first health check needs the gate to run.
        let (face, ports) = (self.face, (self.prefill.port(), gate.port()));
        let proxy = tokio::task::spawn_blocking(move || Proxy::start(face, "nixlv2", ports.0, ports.1)).await.unwrap();
        if step == Step::Decode {
            self.while_streaming(&proxy, fault, &case).await;
        } else {
            self.before_the_reply(&proxy, &gate, step, fault, &case).await;
        }
        match fault {
            Fault::HangUp => {}
            Fault::KillPrefill => self.prefill = worker(),
            Fault::KillDecode => self.decode = worker(),
        }
        holds_nothing(&self.prefill).await;
        holds_nothing(&self.decode).await;
        if self.face == Face::Router {
            proxy.server.wait_for("kvloom_router_requests_in_flight", |count| count == 0.0).await;
        }
    }

    async fn before_the_reply(&mut self, proxy: &Proxy, gate: &Gate, step: Step, fault: Fault, case: &str) {
        let prompt = if (step, fault) == (Step::Prefill, Fault::HangUp) { ENDLESS } else { 100 };
        let reply = tokio::spawn(proxy.post(COMPLETIONS, &request(prompt, 3, case)).send());
        if step == Step::Prefill {
            self.prefill.wait_for("vllm:kv_cache_usage_perc", |used| used > 0.0).await;
        } else {
            gate.reached().await;
        }
        if fault == Fault::HangUp {
            reply.abort();
            // With the gate still shut, so that the decode worker cannot be the one to end the lease.
            holds_nothing(&self.prefill).await;
            return gate.open();
        }
        self.strike(fault);
        gate.open();
        let reply = reply.await.unwrap().unwrap();
        let (status, reply) = (reply.status().as_u16(), reply.json::<Value>().await.unwrap());
        let message = reply.get("error").unwrap_or(&reply)["message"].as_str().unwrap_or_default().to_lowercase();
        match (fault, status) {
            (Fault::KillPrefill, 200) => assert_eq!(reply["choices"], self.answer),
            (Fault::KillPrefill, 502) if (self.face, step) == (Face::Sidecar, Step::Prefill) => {
                assert!(message.contains("prefill worker"), "{reply}");
            }
            (Fault::KillDecode, 502) => assert!(message.contains("worker"), "{reply}"),
            _ => panic!("{status} {reply}"),
        }
    }

    async fn while_streaming(&mut self, proxy: &Proxy, fault: Fault, case: &str) {
        let body = request(100, if fault == Fault::KillPrefill { 12 } else { ENDLESS }, case);
        let mut reply = proxy.post(COMPLETIONS, &with(body, "stream", json!(true))).send().await.unwrap();
        let first = reply.chunk().await.unwrap().unwrap();
        self.strike(fault);
        match fault {
            Fault::HangUp => drop(reply),
            Fault::KillPrefill => assert!([first, reply.bytes().await.unwrap()].concat().ends_with(b"[DONE]\n\n")),
            Fault::KillDecode if self.face == Face::Sidecar => assert!(reply.bytes().await.is_err()),
            Fault::KillDecode => assert!(reply.text().await.unwrap().contains("The worker failed mid-stream")),
        }
    }
}

async fn check_all(face: Face) {
    let (prefill, decode) = (worker(), worker());
    let answer = decode.reply(COMPLETIONS, &request(100, 3, "undisturbed")).await["choices"].take();
    let mut fleet = Fleet { face, prefill, decode, answer };
    for step in [Step::Prefill, Step::BetweenLegs, Step::Pull, Step::Decode] {
        for fault in [Fault::HangUp, Fault::KillPrefill, Fault::KillDecode] {
            fleet.check(step, fault).await;
        }
    }
}

#[tokio::test]
async fn through_the_sidecar() {
    check_all(Face::Sidecar).await;
}

#[tokio::test]
async fn through_the_router() {
    check_all(Face::Router).await;
}

// The gateway must answer while this thread waits for the coordinator to start.
#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_ends_the_lease_of_the_worker_that_holds_it() {
    let prefill = worker();
    let (client, url) = (prefill.client.clone(), format!("{}{COMPLETIONS}", prefill.url));
    let decoding = Arc::new(Notify::new());
    let reached = decoding.clone();
    // Its decode legs never end. As a real gateway may, it gives any other request to a worker without the lease.
    let leg = async move |headers: HeaderMap, Json(body): Json<Value>| {
        if headers["epp-profile"] != "prefill" {
            reached.notify_one();
            std::future::pending::<()>().await;
        }
        Json(client.post(url).json(&body).send().await.unwrap().json::<Value>().await.unwrap())
    };
    let gateway = axum::Router::new().route(COMPLETIONS, post(leg)).fallback(async || StatusCode::NO_CONTENT);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = json!({
        "gateway": {"address": format!("http://{}", listener.local_addr().unwrap()), "timeout": 0},
        "pipeline": {"kv_connector": "kv-nixl", "steps": [{"type": "prefill"}, {"type": "decode"}]},
    });
    tokio::spawn(async { axum::serve(listener, gateway).await });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let coordinator = Server::start(&["coordinator", "--host=127.0.0.1", "--config", file.path().to_str().unwrap()]);

    let post = coordinator.client.post(format!("{}{COMPLETIONS}", coordinator.url));
    let reply = tokio::spawn(post.json(&request(40, 3, "coordinator")).send());
    decoding.notified().await;
    assert_eq!(prefill.metric("kvloom_kv_leases").await, 1.0);
    reply.abort();
    holds_nothing(&prefill).await;
}
